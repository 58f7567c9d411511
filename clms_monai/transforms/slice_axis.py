"""The preprocessing of images that are already on the network's grid."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from monai.config import KeysCollection
from monai.transforms import MapTransform
from torch import Tensor

from clms_monai.errors import InputError
from clms_monai.transforms.steps import record_step


@dataclass(frozen=True)
class _SliceAxis:
    was_added: bool

    def undo(self, array: Tensor) -> Tensor:
        return array[..., 0] if self.was_added else array


class EnsureSliceAxisd(MapTransform):
    """Give a 2D image (C, rows, columns) a slice axis of length 1. A volume (C, rows, columns, slices) is unchanged."""

    def __init__(self, keys: KeysCollection) -> None:
        super().__init__(keys, allow_missing_keys=True)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        image = data[self.keys[0]]
        if image.ndim not in (3, 4):
            raise InputError(f"Expected an image of shape (C, *spatial) in 2D or 3D, got shape {tuple(image.shape)}.")
        if not image.isfinite().all():
            raise InputError("The image contains NaN or infinite values.")
        step = _SliceAxis(was_added=image.ndim == 3)
        result = record_step(data, step)
        for key in self.key_iterator(result):
            tensor = result[key].as_subclass(Tensor)
            result[key] = tensor[..., None] if step.was_added else tensor
        return result
