"""The size, extent, component count and mean intensity of each class of a mask, on its scan's own grid."""

from dataclasses import dataclass

import numpy as np
from monai.data import MetaTensor
from scipy import ndimage

from clms_monai.io.geometry import Grid
from clms_monai.io.validation import format_shape

_MM3_PER_ML = 1000
_CHUNK_VOXEL_COUNT = 2**18  # limits the memory of voxel coordinates


@dataclass(frozen=True)
class ClassMeasurement:
    """The measurements of one class. A value that is undefined for the scan is None.

    Attributes:
        component_count: the number of groups of voxels that are connected through faces (pixels: through edges).
        mean_intensities: one value for each channel of the scan; empty if the class has no voxel.
        volume_ml: defined for a volume whose spacing is known.
        area_mm2: defined for a 2D image whose spacing is known.
        extents_mm: the size of the smallest box that contains every voxel whole. For a volume, the box is aligned
            with the patient's axes (left-right, anterior-posterior, superior-inferior), which needs the scan's
            orientation. For a 2D image, it is (width, height) along the image's axes.
    """

    voxel_count: int
    component_count: int
    mean_intensities: tuple[float, ...]
    volume_ml: float | None
    area_mm2: float | None
    extents_mm: tuple[float, ...] | None


def measure_classes(labels: np.ndarray, image: MetaTensor, class_count: int) -> list[ClassMeasurement]:
    """Measure the classes 1 to `class_count`, each within its bounding box.

    Args:
        labels: integer class indices of shape (*spatial). Values above `class_count` are not measured.
        image: the scan as it was read, of shape (C, *spatial).
        class_count: the number of foreground classes.
    """
    grid = Grid.from_image(image)
    if labels.shape != grid.shape:
        raise ValueError(f"labels has shape {format_shape(labels.shape)}, and the scan {format_shape(grid.shape)}.")
    intensities = image.as_tensor().numpy(force=True)
    measurements = []
    for class_index, box in enumerate(ndimage.find_objects(labels, class_count), start=1):
        if box is None:
            measurements.append(_create_measurement(grid, 0, 0, (), np.zeros(labels.ndim)))
        else:
            measurements.append(_measure_class(labels[box] == class_index, box, intensities, grid))
    return measurements


def _measure_class(mask: np.ndarray, box: tuple[slice, ...], intensities: np.ndarray, grid: Grid) -> ClassMeasurement:
    """Measure the boolean `mask`, which is the `box` of a scan with `intensities` (C, *spatial) and is not empty."""
    mask, grid_indices = _collapse_empty_planes(mask, box)
    index_to_mm = grid.affine[:3, :3] if mask.ndim == 3 else np.diag(grid.spacing[:2])
    flat_indices = np.flatnonzero(mask)
    intensity_sums = np.zeros(len(intensities))
    lower = np.full(mask.ndim, np.inf)
    upper = np.full(mask.ndim, -np.inf)
    for start in range(0, len(flat_indices), _CHUNK_VOXEL_COUNT):
        mask_indices = np.unravel_index(flat_indices[start : start + _CHUNK_VOXEL_COUNT], mask.shape)
        voxel_indices = tuple(grid_indices[axis][indices] for axis, indices in enumerate(mask_indices))
        intensity_sums += [channel[voxel_indices].sum(dtype=np.float64) for channel in intensities]
        centres_mm = index_to_mm @ np.array(voxel_indices, dtype=np.float64)
        lower = np.minimum(lower, centres_mm.min(axis=1))
        upper = np.maximum(upper, centres_mm.max(axis=1))
    voxel_extents_mm = np.abs(index_to_mm).sum(axis=1)
    voxel_count = len(flat_indices)
    _, component_count = ndimage.label(mask)
    mean_intensities = tuple((intensity_sums / voxel_count).tolist())
    return _create_measurement(grid, voxel_count, component_count, mean_intensities, upper - lower + voxel_extents_mm)


def _collapse_empty_planes(mask: np.ndarray, box: tuple[slice, ...]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Shorten each run of empty planes to one plane, which preserves the connected components.

    Otherwise a few distant voxels in each class would make every class as costly as the whole scan.

    Returns:
        The smaller mask, and for each axis the index in the scan of each remaining plane.
    """
    grid_indices = []
    for axis, axis_range in enumerate(box):
        is_occupied = mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis))
        is_retained = is_occupied | np.roll(is_occupied, 1)
        if not is_retained.all():
            mask = mask[(slice(None),) * axis + (is_retained,)]
        grid_indices.append(np.flatnonzero(is_retained) + axis_range.start)
    return mask, grid_indices


def _create_measurement(
    grid: Grid, voxel_count: int, component_count: int, mean_intensities: tuple[float, ...], extents_mm: np.ndarray
) -> ClassMeasurement:
    is_volume = len(grid.shape) == 3
    volume_ml = None
    area_mm2 = None
    # On a sheared grid, a voxel is smaller than the product of its spacings.
    if grid.spacing_known and is_volume:
        volume_ml = voxel_count * abs(float(np.linalg.det(grid.affine[:3, :3]))) / _MM3_PER_ML
    elif grid.spacing_known:
        area_mm2 = voxel_count * float(np.linalg.norm(np.cross(grid.affine[:3, 0], grid.affine[:3, 1])))
    has_extents = grid.has_world_coordinates if is_volume else grid.spacing_known
    return ClassMeasurement(
        voxel_count=voxel_count,
        component_count=int(component_count),
        mean_intensities=mean_intensities,
        volume_ml=volume_ml,
        area_mm2=area_mm2,
        extents_mm=tuple(extents_mm.tolist()) if has_extents else None,
    )
