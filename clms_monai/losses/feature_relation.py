"""The two feature losses of FSM."""

import torch.nn.functional as F
from torch import Tensor, nn


class FeatureRelationLoss(nn.Module):
    """Compares the features of target and source-like images, before and after a rotation."""

    def forward(self, target: Tensor, source: Tensor, rotated_target: Tensor, rotated_source: Tensor) -> list[Tensor]:
        """Return the scalar distillation and contrastive losses of four feature maps of one shape."""
        source_distance = F.mse_loss(source, rotated_source)
        distillation = (source_distance - F.mse_loss(target, rotated_target)).square()
        contrast = F.mse_loss(source, target) + (F.mse_loss(source, rotated_target) - source_distance).square()
        return [distillation, contrast]
