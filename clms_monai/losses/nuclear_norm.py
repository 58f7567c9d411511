"""Nuclear-norm maximisation, as in the TSF authors' release."""

import torch
from torch import Tensor, nn

from clms_monai.transforms.class_maps import to_class_logits
from clms_monai.transforms.slices import flatten_slices


class NuclearNormLoss(nn.Module):
    """The negative mean singular value of the H×W probability map of each class and slice."""

    def forward(self, logits: Tensor) -> Tensor:
        """Return the scalar loss of `logits` (B, C, *spatial)."""
        probabilities = to_class_logits(logits).softmax(1)
        return -torch.linalg.svdvals(flatten_slices(probabilities)).mean()
