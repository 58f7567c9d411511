"""The relation between a scan's grid and the network's, and resampling of logits in blocks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clms_monai.errors import create_unknown_name_error
from clms_monai.interop.nnunet.library import import_nnunet
from clms_monai.interop.nnunet.plans import RESAMPLING_MODULES, ResamplerArguments

# Called as (array (C, z, y, x), new shape, current spacing, new spacing).
type Resampler = Callable[..., np.ndarray]

_BLOCK_SHAPE = (8, 64, 64)  # with 100 classes, a block still fits in a CPU's cache


def create_resampler(function: str, arguments: Mapping[str, Any]) -> Resampler:
    """Return nnU-Net's resampling function of the name `function`, with `arguments` bound."""
    if function not in RESAMPLING_MODULES:
        raise create_unknown_name_error("resampling function", function, list(RESAMPLING_MODULES))
    keywords = ResamplerArguments.model_validate(arguments).model_dump(exclude_unset=True)
    if function == "resample_torch_fornnunet":
        keywords["num_threads"] = torch.get_num_threads()  # it changes the process's thread count while it runs
    return partial(getattr(import_nnunet(RESAMPLING_MODULES[function]), function), **keywords)


@dataclass(frozen=True)
class Reorientation:
    """Flips of a scan's spatial axes, followed by the permutation to nnU-Net's (slices, rows, columns)."""

    flips: tuple[int, ...]
    order: tuple[int, ...]
    is_2d: bool

    def apply(self, array: np.ndarray) -> np.ndarray:
        """Return a view (C, slices, rows, columns) of `array` (C, X, Y[, Z])."""
        volume = array[..., None] if self.is_2d else array
        flipped = np.flip(volume, tuple(axis + 1 for axis in self.flips))
        return flipped.transpose(0, *(axis + 1 for axis in self.order))


@dataclass(frozen=True)
class Block:
    """A part of the scan's grid, and the values of the network's grid that it is interpolated from.

    Attributes:
        values: (slices, rows, columns, C), in float32.
        coordinates: for each spatial axis, the positions in `values` of the block's voxels.
    """

    values: Tensor
    coordinates: tuple[Tensor, ...]

    def resample(self, channels: Tensor | slice = slice(None)) -> Tensor:
        """Return `channels` of the values on the block's part of the scan's grid, (slices, rows, columns, C')."""
        result = self.values[..., channels]
        for dim in (2, 1, 0):  # the last step has the largest output, and copies the longest contiguous runs
            result = _interpolate(result, self.coordinates[dim], dim)
        return result


@dataclass(frozen=True)
class NetworkGrid:
    """The reorientation, crop and resampling of one scan. All but `scan_shape` have nnU-Net's axis order.

    Attributes:
        scan_shape: the scan's own spatial shape.
        box: the crop of the reoriented scan.
        resampler: the plans' resampling function for logits.
    """

    scan_shape: tuple[int, ...]
    reorientation: Reorientation
    box: tuple[slice, ...]
    scan_spacing: tuple[float, ...]
    network_spacing: tuple[float, ...]
    resampler: Resampler

    def undo(self, array: Tensor) -> Tensor:
        """Map `array` (C, rows, columns, slices) to the scan's grid, with zeros outside the crop."""
        result = torch.zeros(len(array), *self.scan_shape)
        return self.resample_into(result, array, lambda block: block.resample().movedim(-1, 0))

    def resample_into(self, result: Tensor, array: Tensor, convert: Callable[[Block], Tensor]) -> Tensor:
        """Resample `array` (C, rows, columns, slices) into the crop of `result` (C', *scan_shape), and return that.

        Args:
            convert: returns the values of `result` for one block, broadcastable to (C', slices, rows, columns).
        """
        cropped_view = self.reorientation.apply(result.numpy())[:, *self.box]
        source = array.permute(3, 1, 2, 0)
        parts = [self._split_axis(axis, source.shape[axis], cropped_view.shape[axis + 1]) for axis in range(3)]
        for block_parts in product(*parts):
            target_box, source_box, coordinates = zip(*block_parts, strict=True)
            block = Block(source[source_box].float().contiguous(), coordinates)
            cropped_view[:, *target_box] = convert(block).numpy()
        return result

    def _split_axis(self, axis: int, length: int, new_length: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield each block's range in the output, the input range that it reads, and its coordinates in that."""
        all_coordinates = self._get_coordinates(axis, length, new_length)
        for start in range(0, new_length, _BLOCK_SHAPE[axis]):
            target_range = slice(start, start + _BLOCK_SHAPE[axis])
            coordinates = all_coordinates[target_range]
            source_range = slice(int(coordinates.min()), int(coordinates.max().ceil()) + 1)
            yield target_range, source_range, coordinates - source_range.start

    def _get_coordinates(self, axis: int, length: int, new_length: int) -> Tensor:
        """Return the coordinate along `axis` that nnU-Net samples for each output index, by resampling a ramp.

        Where nnU-Net takes the nearest voxel, as between thick slices, the coordinates are integers.
        """
        shape = [1, 1, 1]
        shape[axis] = -1
        ramp = np.arange(length, dtype=np.float64).reshape(1, *shape)
        shape[axis] = new_length
        return torch.from_numpy(self.resampler(ramp, shape, self.network_spacing, self.scan_spacing).flatten())


def _interpolate(array: Tensor, coordinates: Tensor, dim: int) -> Tensor:
    """Sample `array` linearly at `coordinates` along `dim`."""
    lower_indices = coordinates.floor().long()
    lower = array.index_select(dim, lower_indices)
    weights = (coordinates - lower_indices).float()
    if not weights.any():
        return lower
    upper = array.index_select(dim, (lower_indices + 1).clamp(max=array.shape[dim] - 1))
    return lower.lerp_(upper, weights.view(-1, *[1] * (array.ndim - dim - 1)))
