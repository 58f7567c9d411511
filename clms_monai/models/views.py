"""In-plane perturbations of a network's input that are inverted on its output."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from clms_monai.networks.interpolation import resize_linear
from clms_monai.networks.layers import SIZE_MULTIPLE
from clms_monai.runtime.devices import full_precision

Predictor = Callable[[Tensor], Tensor]  # from patches (B, C, *spatial) to logits on the same grid
View = Callable[[Predictor, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class RotatedView:
    """Rotates patches by `degrees`, and shrinks them by the factor `shrink`."""

    degrees: float
    shrink: float

    def __call__(self, predictor: Predictor, patches: Tensor) -> Tensor:
        angle = math.radians(self.degrees)
        rotation = torch.tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        matrix = self.shrink * rotation
        logits = predictor(_warp_in_plane(patches, matrix))
        return _warp_in_plane(logits, matrix.inverse())


@dataclass(frozen=True)
class RescaledView:
    """Resizes patches in plane by about `scale`, to a multiple of 32 pixels."""

    scale: float

    def __call__(self, predictor: Predictor, patches: Tensor) -> Tensor:
        if self.scale == 1:
            return predictor(patches)
        in_plane_size = [
            SIZE_MULTIPLE * max(1, round(self.scale * length / SIZE_MULTIPLE)) for length in patches.shape[2:4]
        ]
        logits = predictor(resize_linear(patches, [*in_plane_size, *patches.shape[4:]]))
        return resize_linear(logits.float(), patches.shape[2:])


def _warp_in_plane(patches: Tensor, matrix: Tensor) -> Tensor:
    """Apply the 2×2 `matrix`, in normalised coordinates, to the rows and columns of (B, C, *spatial)."""
    if patches.ndim == 5:
        slices_as_channels = patches.movedim(4, 2).flatten(1, 2)
        return _warp_in_plane(slices_as_channels, matrix).unflatten(1, (patches.shape[1], -1)).movedim(2, 4)
    with full_precision(patches):
        affine = F.pad(matrix, (0, 1)).to(patches.device, non_blocking=True).expand(len(patches), 2, 3)
        grid = F.affine_grid(affine, list(patches.shape), align_corners=False)
        return F.grid_sample(patches.float(), grid, padding_mode="border", align_corners=False)
