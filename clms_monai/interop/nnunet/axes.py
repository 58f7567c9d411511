"""Conversion from nnU-Net's axis order, (slices, rows, columns), to (rows, columns, slices). 2D has only one order."""

from collections.abc import Sequence


def to_slices_last[T](values: Sequence[T]) -> list[T]:
    """Reorder one value for each spatial axis, such as a patch size or a stride."""
    return [*values[1:], values[0]] if len(values) == 3 else list(values)


def to_slices_last_axes(axes: Sequence[int], spatial_dims: int) -> list[int]:
    """Return the sorted indices that nnU-Net's spatial `axes` have in a patch of a `SegmentationModel`."""
    order = to_slices_last(range(spatial_dims))
    return sorted(order.index(axis) for axis in axes)
