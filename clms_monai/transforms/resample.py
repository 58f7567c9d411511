"""Cropping and resampling of a stack of slices, in plane or along all three axes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from monai.config import KeysCollection
from monai.transforms import MapTransform
from torch import Tensor

from clms_monai.errors import InputError
from clms_monai.transforms.steps import record_step

_MAX_FIELD_OF_VIEW_RATIO = 12


def resize_slices(stack: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `stack` (C, H, W, D) to the in-plane `size`, keeping the field of view. Integer tensors are label maps."""
    if tuple(stack.shape[1:3]) == tuple(size):
        return stack
    is_downsampling = any(new < old for new, old in zip(size, stack.shape[1:3], strict=True))
    resize = partial(F.interpolate, size=tuple(size), mode="bilinear", antialias=is_downsampling)
    slices = stack.permute(3, 0, 1, 2)
    if not slices.is_contiguous():  # PyTorch transposes a matrix several times faster than a volume
        slices = stack.reshape(-1, len(slices)).T.contiguous().view(slices.shape)
    resized = resize(slices) if slices.is_floating_point() else _resize_labels(slices, resize)
    return resized.permute(1, 2, 3, 0)


def resize_volume(volume: Tensor, shape: Sequence[int]) -> Tensor:
    """Resize `volume` (C, H, W, D) to `shape`, keeping the field of view. Integer tensors are label maps."""
    if not volume.is_floating_point():
        return _resize_labels(volume, partial(resize_volume, shape=shape))
    # PyTorch has antialiasing only in 2D, so the plane and the slice axis are resized in turn. The slice axis is
    # resized while the plane is at its smaller size.
    if shape[0] * shape[1] < volume.shape[1] * volume.shape[2]:
        return _resize_slice_axis(resize_slices(volume, shape[:2]), shape[2])
    return resize_slices(_resize_slice_axis(volume, shape[2]), shape[:2])


def _resize_slice_axis(volume: Tensor, slice_count: int) -> Tensor:
    slices_as_columns = volume.transpose(2, 3)
    return resize_slices(slices_as_columns, (volume.shape[1], slice_count)).transpose(2, 3)


def _resize_labels(labels: Tensor, resize: Callable[[Tensor], Tensor]) -> Tensor:
    """Assign each new pixel the label with the largest interpolated fraction. Ties go to the lowest label."""
    first, *others = labels.unique_consecutive().unique().tolist()  # sorting runs is faster than sorting pixels
    max_fraction = resize((labels == first).float())
    result = torch.full_like(max_fraction, first, dtype=labels.dtype)
    for value in others:
        fraction = resize((labels == value).float())
        result.masked_fill_(fraction > max_fraction, value)
        max_fraction.clamp_(min=fraction)
    return result


@dataclass(frozen=True)
class _Resize:
    size: tuple[int, ...]

    def undo(self, array: Tensor) -> Tensor:
        return resize_slices(array, self.size)


@dataclass(frozen=True)
class _ResizeVolume:
    shape: tuple[int, ...]

    def undo(self, array: Tensor) -> Tensor:
        return resize_volume(array, self.shape)


def _compute_resampled_shape(
    shape: Sequence[int], spacing: Sequence[float], target_spacing: Sequence[float], training_shape: Sequence[int]
) -> list[int]:
    """Return the shape at `target_spacing`. Raises `InputError` if it is implausibly far from `training_shape`."""
    field_of_view = [count * step for count, step in zip(shape, spacing, strict=True)]
    training_extent = max(count * step for count, step in zip(training_shape, target_spacing, strict=True))
    if not 1 / _MAX_FIELD_OF_VIEW_RATIO < max(field_of_view) / training_extent < _MAX_FIELD_OF_VIEW_RATIO:
        raise InputError(
            f"its field of view is {max(field_of_view):.4g} mm, but the model was trained on about "
            f"{training_extent:.0f} mm. Check the voxel size in its header."
        )
    return [max(1, round(length / step)) for length, step in zip(field_of_view, target_spacing, strict=True)]


def _rescale_spacing(spacing: Sequence[float], shape: Sequence[int], new_shape: Sequence[int]) -> tuple[float, ...]:
    return tuple(step * old / new for step, old, new in zip(spacing, shape, new_shape, strict=True))


@dataclass(frozen=True)
class _Crop:
    margins: tuple[int, ...]

    def undo(self, array: Tensor) -> Tensor:
        return F.pad(array, self.margins)


class ResampleSlicesd(MapTransform):
    """Resample each slice of (C, H, W, D) to the network's grid.

    Args:
        size: the side length of the network's input.
        spacing: pixel size in mm to resample to, so that an organ keeps its size; the inferer then tiles or pads.
            Without it, and for scans whose spacing is unknown, each slice is resized to `size` × `size`.
    """

    def __init__(
        self, keys: KeysCollection, *, size: int, spacing: float | None = None, allow_missing_keys: bool = True
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.size = size
        self.spacing = spacing

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        shape = tuple(data[self.keys[0]].shape[1:3])
        size = [self.size, self.size]
        if self.spacing and data.get("pixel_spacing"):
            size = _compute_resampled_shape(shape, data["pixel_spacing"], [self.spacing] * 2, size)
        result = record_step(data, _Resize(shape))
        if spacing := data.get("pixel_spacing"):
            result["pixel_spacing"] = _rescale_spacing(spacing, shape, size)
        for key in self.key_iterator(result):
            result[key] = resize_slices(result[key], size)
        return result


class ResampleVolumed(MapTransform):
    """Resample (C, H, W, D) along all three axes to a 3D network's grid.

    Args:
        shape: the voxel counts of a typical training scan on that grid.
        spacing: the voxel size in mm to resample to, along H, W and D. Without it, and for scans whose spacing is
            unknown, the volume is resized to `shape`.
    """

    def __init__(
        self,
        keys: KeysCollection,
        *,
        shape: Sequence[int],
        spacing: Sequence[float] | None = None,
        allow_missing_keys: bool = True,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.shape = shape
        self.spacing = spacing

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        shape = tuple(data[self.keys[0]].shape[1:])
        new_shape = self.shape
        result = record_step(data, _ResizeVolume(shape))
        if data.get("slice_spacing"):
            spacing = (*data["pixel_spacing"], data["slice_spacing"])
            if self.spacing:
                new_shape = _compute_resampled_shape(shape, spacing, self.spacing, self.shape)
            new_spacing = _rescale_spacing(spacing, shape, new_shape)
            result["pixel_spacing"] = new_spacing[:2]
            result["slice_spacing"] = new_spacing[2]
        for key in self.key_iterator(result):
            result[key] = resize_volume(result[key], new_shape)
        return result


class CropPaddingd(MapTransform):
    """Crop the constant outer rows, columns and slices of (C, H, W, D), so that padding does not affect results."""

    def __init__(self, keys: KeysCollection, *, allow_missing_keys: bool = True) -> None:
        super().__init__(keys, allow_missing_keys)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        image = data[self.keys[0]]
        intensities = image.numpy(force=True)  # NumPy reduces booleans several times faster than PyTorch
        is_content = (intensities != intensities[:, :1, :1, :1]).any(0)
        if not is_content.any():
            return dict(data)
        box = [slice(None)]
        margins: list[int] = []
        for axis in range(3):
            indices = is_content.any(tuple({0, 1, 2} - {axis})).nonzero()[0]
            start = int(indices[0])
            stop = int(indices[-1]) + 1
            box.append(slice(start, stop))
            margins = [start, is_content.shape[axis] - stop, *margins]
        result = record_step(data, _Crop(tuple(margins)))
        for key in self.key_iterator(result):
            result[key] = result[key][tuple(box)]
        return result
