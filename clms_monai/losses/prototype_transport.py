"""The prototype-anchored alignment loss of PAFA-CL."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.runtime.devices import full_precision


class PrototypeTransportLoss(nn.Module):
    """The bidirectional transport cost between voxel features and class prototypes.

    Args:
        classes: the number of classes, including the background.
        temperature: divides the class logits.
        decay: the decay of the moving average of the class fractions, which each call updates.
    """

    class_fractions: Tensor

    def __init__(self, *, classes: int, temperature: float = 0.1, decay: float = 0.999) -> None:
        super().__init__()
        self.temperature = temperature
        self.decay = decay
        self.register_buffer("class_fractions", torch.full([classes], 1 / classes))

    def forward(self, features: Tensor, scores: Tensor, prototypes: Tensor) -> Tensor:
        """Return the scalar loss of `features` (N, C), logits `scores` (N, classes) and `prototypes` (classes, C)."""
        scores = scores / self.temperature
        with full_precision(features):
            cost = 1 - F.normalize(features.float()) @ F.normalize(prototypes).T
        batch_fractions = (scores.detach() + self.class_fractions.log()).softmax(1).mean(0)
        self.class_fractions = batch_fractions.lerp(self.class_fractions, self.decay)
        cost_to_prototypes = ((scores + self.class_fractions.log()).softmax(1) * cost).sum(1).mean()
        cost_to_voxels = (self.class_fractions * (scores.softmax(0) * cost).sum(0)).sum()
        return (cost_to_prototypes + cost_to_voxels) / 2
