"""The compactness-weighted Dice loss of FSM."""

import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.losses.dice import compute_dice
from clms_monai.losses.targets import convert_target
from clms_monai.transforms.class_maps import foreground_probabilities
from clms_monai.transforms.slices import flatten_slices


class CompactDiceLoss(nn.Module):
    """1 - Dice of each slice and class, weighted by 100 * area / perimeter² of its mask. An empty mask has weight 0."""

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        """Return the scalar loss of `logits` (B, C, *spatial). `masks` is any target that `ConsistencyLoss` accepts."""
        masks, is_labelled = convert_target(masks, logits)
        predicted = foreground_probabilities(logits)
        if is_labelled is not None:
            predicted = predicted * is_labelled
        masks = flatten_slices(masks)
        eroded = -F.max_pool2d(-F.pad(masks, [1] * 4), 3, stride=1)
        area = masks.sum((2, 3))
        perimeter = (masks - eroded).sum((2, 3))
        compactness = 100 * area / perimeter.clamp(min=1).square()
        dice = compute_dice(flatten_slices(predicted), masks, dims=(2, 3), smooth=1.0)
        return (compactness * (1 - dice)).mean()
