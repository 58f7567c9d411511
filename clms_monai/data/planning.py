"""Deriving a 3D network's voxel spacing, patch size, kernels and strides from the training scans' geometry.

Axes are (rows, columns, slices). Every result is made of lists and numbers, so that a config can store it as JSON.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypedDict

from clms_monai.errors import InputError

_PATCH_STEP = 16  # most U-Nets halve each axis up to four times
_MIN_PATCH_SIDE = 4
_MIN_FEATURE_SIDE = 4
_MIN_LEVEL_COUNT = 3  # required by MONAI's DynUNet
# Halving the finer axes brings a voxel closer to a cube only while the ratio of its sides exceeds this.
_MAX_ISOTROPIC_RATIO = math.sqrt(2)
_SPACING_DECIMALS = 4


class ScanGeometry(NamedTuple):
    """A volume's voxel counts, and its voxel spacing in mm if the file states it."""

    shape: tuple[int, ...]
    spacing: tuple[float, ...] | None


class Topology(TypedDict):
    """For each level of a U-Net, finest first, the kernel size and the stride that leads to it along each axis."""

    kernel_sizes: list[list[int]]
    strides: list[list[int]]


@dataclass(frozen=True, kw_only=True)
class VolumePlanner:
    """Plans for the median scan.

    Attributes:
        field_of_view: its extent along each axis.
        spacing: its voxel spacing.
        spacing_known: whether both are in mm. Otherwise they are in voxels.
    """

    field_of_view: tuple[float, ...]
    spacing: tuple[float, ...]
    spacing_known: bool = True

    @classmethod
    def from_scans(cls, scans: Sequence[ScanGeometry]) -> Self:
        """Take the medians of the scans whose spacing is known, or of all if there is no such scan."""
        measured_scans = [scan for scan in scans if scan.spacing]
        spacings = []
        fields_of_view = []
        for scan in measured_scans or scans:
            spacing = scan.spacing or (1.0, 1.0, 1.0)
            spacings.append(spacing)
            fields_of_view.append([count * step for count, step in zip(scan.shape, spacing, strict=True)])
        return cls(
            field_of_view=_compute_medians(fields_of_view),
            spacing=_compute_medians(spacings),
            spacing_known=bool(measured_scans),
        )

    def plan_spacing(self, max_voxels: int) -> list[float]:
        """Return the finest spacing, no finer than the scans', at which the median scan has at most `max_voxels`.

        The finest axes are coarsened first, so thick slices are kept for as long as possible. Rows and columns get
        the same spacing, because augmentation rotates in their plane.
        """
        _validate_voxel_count("scan_voxels", max_voxels)
        pixel_size = min(self.spacing[:2])
        native_spacing = [pixel_size, pixel_size, self.spacing[2]]
        min_voxel_volume = math.prod(self.field_of_view) / max_voxels
        # If the k finest axes share the spacing s, the voxel volume is s**k times the spacing of the other axes.
        ordered_spacing = sorted(native_spacing)
        lower_bound = min((min_voxel_volume / math.prod(ordered_spacing[k:])) ** (1 / k) for k in (1, 2, 3))
        return [round(max(step, lower_bound), _SPACING_DECIMALS) for step in native_spacing]

    def compute_shape(self, spacing: Sequence[float]) -> list[int]:
        """Return the median scan's voxel counts at `spacing`."""
        validate_axis_values("spacing", spacing, float)
        return [max(1, round(length / step)) for length, step in zip(self.field_of_view, spacing, strict=True)]

    def plan_patch_size(self, spacing: Sequence[float], max_voxels: int) -> list[int]:
        """Return a patch of at most `max_voxels` that covers much of the median scan, and is close to a cube in mm.

        Each side is a multiple of 16, or else 4 or 8.
        """
        _validate_voxel_count("patch_voxels", max_voxels)
        largest_size = [_fit_side(length) for length in self.compute_shape(spacing)]
        size = list(largest_size)

        def get_extent(axis: int) -> float:
            return size[axis] * spacing[axis]

        while math.prod(size) > max_voxels:
            axis = max((axis for axis in (2, 1, 0) if size[axis] > _MIN_PATCH_SIDE), key=get_extent)
            size[axis] = max(size[axis] - _PATCH_STEP, size[axis] // 2)

        def get_larger_side(axis: int) -> int:
            return min(size[axis] + _PATCH_STEP, size[axis] * 2)

        def can_grow(axis: int) -> bool:
            voxel_count = math.prod(size) // size[axis] * get_larger_side(axis)
            return size[axis] < largest_size[axis] and voxel_count <= max_voxels

        # The last reduction may have freed more voxels than necessary.
        while axes := list(filter(can_grow, range(3))):
            axis = min(axes, key=get_extent)
            size[axis] = get_larger_side(axis)
        return size


def plan_topology(spacing: Sequence[float], patch_size: Sequence[int], max_levels: int) -> Topology:
    """Return the levels of a U-Net for patches of `patch_size` at `spacing`.

    An axis with distinctly coarser spacing is neither convolved nor halved until the other axes have reached its
    spacing. No axis is halved to an odd remainder or to fewer than four voxels.
    """
    validate_axis_values("spacing", spacing, float)
    validate_axis_values("size", patch_size, int)
    level_spacing = list(spacing)
    level_size = list(patch_size)
    stride = [1, 1, 1]
    kernel_size = [1, 1, 1]
    topology = Topology(kernel_sizes=[], strides=[])
    while len(topology["strides"]) < max_levels:
        for axis in _select_finest_axes(level_spacing, range(3)):
            kernel_size[axis] = 3
        topology["kernel_sizes"].append(list(kernel_size))
        topology["strides"].append(stride)

        divisible_axes = [axis for axis, side in enumerate(level_size) if side % 2 == 0]
        halvable_axes = [axis for axis in divisible_axes if level_size[axis] >= 2 * _MIN_FEATURE_SIDE]
        if not halvable_axes and len(topology["strides"]) >= _MIN_LEVEL_COUNT:
            break
        stride = [1, 1, 1]
        for axis in _select_finest_axes(level_spacing, halvable_axes):
            stride[axis] = 2
            kernel_size[axis] = 3  # a kernel of 1 with a stride of 2 would skip every other voxel
            level_spacing[axis] *= 2
            level_size[axis] //= 2
    return topology


def validate_axis_values(name: str, values: Any, value_type: type[int | float]) -> None:
    """Raise `InputError` unless `values` is a list of three positive numbers of `value_type`."""
    accepted_types = (int,) if value_type is int else (int, float)
    has_three_items = isinstance(values, list | tuple) and len(values) == 3
    if not has_three_items or not all(type(value) in accepted_types and 0 < value < math.inf for value in values):
        noun = "integers" if value_type is int else "numbers"
        raise InputError(
            f"{name}: with spatial_dims=3 it must be three positive {noun}, [rows, columns, slices], got {values!r}."
        )


def _validate_voxel_count(name: str, count: Any) -> None:
    minimum = _MIN_PATCH_SIDE**3
    if not isinstance(count, int | float) or not count >= minimum:
        raise InputError(f"{name}: must be a number of voxels, at least {minimum}, got {count!r}.")


def _compute_medians(rows: Sequence[Sequence[float]]) -> tuple[float, ...]:
    return tuple(statistics.median(column) for column in zip(*rows, strict=True))


def _fit_side(length: int) -> int:
    """Round `length` down to a multiple of 16, or if it is shorter, to the nearest of 4, 8 and 16."""
    if length >= _PATCH_STEP:
        return length - length % _PATCH_STEP
    return max(_MIN_PATCH_SIDE, 2 ** round(math.log2(length)))


def _select_finest_axes(spacing: Sequence[float], axes: Sequence[int]) -> list[int]:
    """Return those of `axes` whose spacing is close to the finest among them."""
    finest_spacing = min((spacing[axis] for axis in axes), default=0)
    return [axis for axis in axes if spacing[axis] <= _MAX_ISOTROPIC_RATIO * finest_spacing]
