"""The gated CRF loss (Obukhov et al. 2019), as TSF uses it."""

import math
from itertools import product

import torch
from torch import Tensor, nn

from clms_monai.transforms.class_maps import to_class_logits


class GatedCRFLoss(nn.Module):
    """Penalises different predictions for nearby pixels of similar intensity. Neighbours lie in the same slice.

    Args:
        radius: the maximum offset between neighbours along H and W, in pixels.
        position_width: the standard deviation of the spatial kernel, in pixels.
        colour_width: the standard deviation of the intensity kernel.
    """

    def __init__(self, *, radius: int = 5, position_width: float = 6.0, colour_width: float = 0.1) -> None:
        super().__init__()
        self.radius = radius
        self.position_width = position_width
        self.colour_width = colour_width

    def forward(self, logits: Tensor, image: Tensor) -> Tensor:
        """Return the scalar loss of `logits` (B, C, *spatial), given `image` (B, channels, *spatial) in [0, 1]."""
        probabilities = to_class_logits(logits).softmax(1)
        height, width = probabilities.shape[2:4]
        total = probabilities.new_zeros(())
        # Each pair is visited once and counted twice; unfolding the window would take 121 times the map's memory.
        for dy, dx in product(range(self.radius + 1), range(-self.radius, self.radius + 1)):
            if (dy, dx) <= (0, 0) or dy >= height or abs(dx) >= width:
                continue
            difference = _crop_overlap(image, -dy, -dx) - _crop_overlap(image, dy, dx)
            intensity_weight = torch.exp(-difference.square().sum(1) / (2 * self.colour_width**2))
            position_weight = math.exp(-(dy**2 + dx**2) / (2 * self.position_width**2))
            agreement = (_crop_overlap(probabilities, -dy, -dx) * _crop_overlap(probabilities, dy, dx)).sum(1)
            total = total + 2 * position_weight * (intensity_weight * (1 - agreement)).sum()
        return total / probabilities[:, 0].numel()


def _crop_overlap(batch: Tensor, dy: int, dx: int) -> Tensor:
    """Crop `batch` to its overlap with a copy of itself shifted by `dy` rows and `dx` columns."""
    height, width = batch.shape[2:4]
    return batch[:, :, max(0, dy) : height + min(0, dy), max(0, dx) : width + min(0, dx)]
