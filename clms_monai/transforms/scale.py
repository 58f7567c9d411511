"""Intensity scaling of a stack of slices to [-1, 1]."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import MapTransform
from monai.utils import look_up_option
from torch import Tensor

_SAMPLE_SIZE = 1_000_000
_MAX_Z_SCORE = 3.0


def subsample_voxels(image: Tensor) -> np.ndarray:
    """Return an evenly strided subsample of `image`, large enough to estimate percentiles."""
    values = image.flatten().numpy()
    stride = max(1, len(values) // _SAMPLE_SIZE) | 1  # odd, to avoid aliasing with even side lengths
    return values[::stride]


def _compute_tissue_range(image: Tensor, lower: float, upper: float) -> tuple[float, float]:
    """Return the `lower` percentile of all voxels and the `upper` percentile of the tissue, which excludes air."""
    values = subsample_voxels(image)
    low = float(np.percentile(values, lower))
    tissue = values
    for _ in range(3):
        brighter = values[values > low + 0.2 * (tissue.mean() - low)]
        tissue = brighter if len(brighter) else tissue
    return low, float(np.percentile(tissue, upper))


class ScaleSlicesd(MapTransform):
    """Scale the intensities of (C, H, W, D) to [-1, 1]. A constant input becomes -1.

    Args:
        mode: `slice` takes each slice's minimum and maximum, as the CLMS paper does. `percentile` takes the scan's
            `lower` and `upper` percentiles, and clips. `z_score` takes the scan's mean and three standard deviations
            on each side, and clips.
        colour: whether the channels are colours, which share one range. Otherwise each channel has its own.
    """

    def __init__(
        self,
        keys: KeysCollection,
        *,
        mode: str = "percentile",
        lower: float = 0.5,
        upper: float = 99.0,
        colour: bool = False,
    ) -> None:
        super().__init__(keys)
        self.mode = look_up_option(mode, ("slice", "percentile", "z_score"))
        self.lower = lower
        self.upper = upper
        self.colour = colour

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            image = result[key].float().clone()
            channel_groups = [image] if self.colour else image.split(1)
            for group in channel_groups:
                low, high = self._compute_range(group)
                group.sub_(low).div_((high - low).clamp(min=1e-20)).clamp_(0, 1).mul_(2).sub_(1)
            result[key] = image
        return result

    def _compute_range(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the intensities that map to -1 and 1, as scalars or with shape (D,)."""
        if self.mode == "slice":
            return image.amin((0, 1, 2)), image.amax((0, 1, 2))
        if self.mode == "z_score":
            mean = image.mean()
            half_width = _MAX_Z_SCORE * image.std(correction=0)
            return mean - half_width, mean + half_width
        low, high = image.new_tensor(_compute_tissue_range(image, self.lower, self.upper))
        return low, high
