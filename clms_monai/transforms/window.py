"""Intensity windowing of CT, for models that also accept MRI."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import MapTransform
from torch import Tensor

from clms_monai.errors import InputError
from clms_monai.transforms.scale import subsample_voxels

_MIN_TISSUE_HU = -300
_MIN_MEDIAN_TISSUE_HU = -150
_MAX_MEDIAN_TISSUE_HU = 500


def is_in_hounsfield_units(image: Tensor) -> bool:
    """Return whether `image` has air far below zero and soft tissue near zero. Most files do not store a modality."""
    values = subsample_voxels(image)
    tissue = values[values > _MIN_TISSUE_HU]
    has_air_and_tissue = 0 < len(tissue) < 0.99 * len(values)
    return has_air_and_tissue and bool(_MIN_MEDIAN_TISSUE_HU < np.median(tissue) < _MAX_MEDIAN_TISSUE_HU)


class WindowCTd(MapTransform):
    """Clip each channel of (C, H, W, D) that is in Hounsfield units to [`lower`, `upper`]. Others are unchanged."""

    def __init__(self, keys: KeysCollection, *, lower: float = -200.0, upper: float = 700.0) -> None:
        super().__init__(keys)
        if not lower < upper:
            raise InputError(f"The CT window must run from a lower to a higher value, not from {lower} to {upper}.")
        self.lower = lower
        self.upper = upper

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            result[key] = result[key].clone()
            for channel in filter(is_in_hounsfield_units, result[key]):
                channel.clamp_(self.lower, self.upper)
        return result
