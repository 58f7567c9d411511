"""The entropy of predicted class probabilities."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from clms_monai.transforms.class_maps import to_class_logits


def compute_voxel_entropy(logits: Tensor, weights: Sequence[float] | None = None) -> Tensor:
    """Compute entropies (B, *spatial) from `logits` (B, C, *spatial), with optional class `weights` (K + 1,)."""
    log_probabilities = to_class_logits(logits).log_softmax(1).movedim(1, -1)
    terms = -log_probabilities.exp() * log_probabilities
    if weights is not None:
        terms = terms * torch.tensor(weights, dtype=terms.dtype).to(terms.device, non_blocking=True)
    return terms.sum(-1)


class EntropyLoss(nn.Module):
    """The mean entropy of all voxels.

    Args:
        weights: the weight of each class's term, with the background first.
    """

    def __init__(self, *, weights: Sequence[float] | None = None) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, logits: Tensor) -> Tensor:
        """Return the scalar loss of `logits` (B, C, *spatial)."""
        return compute_voxel_entropy(logits, self.weights).mean()
