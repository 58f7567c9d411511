"""Voxel grids, lazily loaded images, and the alignment of one grid to another."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from monai.data import MetaTensor
from scipy.linalg import polar

from clms_monai.errors import InputError
from clms_monai.io.validation import format_shape, validate_voxel_count

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # its own inverse
TOLERANCE_VOXELS = 0.1  # far above the rounding error of headers, far below a visible shift

_MAX_ORTHOGONAL_COSINE = 1e-5
_MIN_DIRECTION_DETERMINANT = 1e-3
_MILLIMETRES_PER_UNIT = {
    "m": 1000.0,
    "meter": 1000.0,
    "cm": 10.0,
    "centimeter": 10.0,
    "mm": 1.0,
    "millimeter": 1.0,
    "um": 1e-3,
    "μm": 1e-3,
    "micron": 1e-3,
    "micrometer": 1e-3,
    "nm": 1e-6,
    "nanometer": 1e-6,
    "inch": 25.4,
}


@dataclass(frozen=True, eq=False)
class Grid:
    """A spatial shape and the 4 x 4 affine from voxel indices to RAS millimetres.

    Attributes:
        spacing_known: false if the header states no voxel size. The affine is then a placeholder.
        position_known: false if the header states a voxel size but no origin or orientation, as in a TIFF.
        itk_transforms: for a header that ITK may interpret differently, the 4 x 4 transforms from this grid's world
            coordinates to ITK's. A label drawn in an ITK-based program is stored in those coordinates.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    spacing_known: bool = True
    position_known: bool = True
    itk_transforms: tuple[np.ndarray, ...] = ()

    @classmethod
    def from_image(cls, image: MetaTensor) -> Grid:
        """Return the grid of `image`, which has shape (C, *spatial)."""
        affine = np.eye(4)
        rank = image.affine.shape[-1] - 1  # MONAI gives some 2D images a 3 x 3 affine
        axes = [*range(rank), 3]
        affine[np.ix_(axes, axes)] = image.affine.cpu().numpy()
        return cls(
            tuple(image.shape[1:]),
            affine,
            spacing_known=bool(image.meta.get("spacing_known", True)),
            position_known=bool(image.meta.get("position_known", True)),
            itk_transforms=tuple(np.asarray(image.meta.get("itk_transforms", ()))),
        )

    def to_metadata(self) -> dict[str, Any]:
        """Return the `MetaTensor.meta` entries that `Grid.from_image` reads."""
        metadata: dict[str, Any] = {"spacing_known": self.spacing_known}
        if not self.position_known:
            metadata["position_known"] = False
        if self.itk_transforms:
            metadata["itk_transforms"] = np.stack(self.itk_transforms)
        return metadata

    @property
    def shape_3d(self) -> tuple[int, ...]:
        return (*self.shape, 1)[:3]

    @property
    def spacing(self) -> np.ndarray:
        return compute_spacing(self.affine)

    @property
    def has_world_coordinates(self) -> bool:
        return self.spacing_known and self.position_known

    def __str__(self) -> str:
        description = f"shape {format_shape(self.shape)}"
        if self.spacing_known:
            description += f", spacing {format_shape(self.spacing.round(4))} mm"
        if self.has_world_coordinates:
            origin = ", ".join(f"{round(value, 3):zg}" for value in self.affine[:3, 3])
            description += f", origin ({origin}) mm RAS"
        return description


@dataclass(frozen=True, eq=False)
class LazyImage:
    """The result of every format's reader. Construction validates the header; only loading decodes voxels.

    Attributes:
        load: returns the voxels, of shape (channels, *grid.shape).
        load_intensities: replaces `load` for a scan, if the header has fields that do not apply to labels.
        notices: assumptions about the header, which are logged on loading.
        is_cropped: whether the format may omit empty margins, as Slicer segmentations and DICOM SEG do.
    """

    name: str
    grid: Grid
    load: Callable[[], np.ndarray]
    channel_count: int = 1
    notices: tuple[str, ...] = ()
    slice_axis: int | None = None
    is_cropped: bool = False
    segments: Mapping[int, str] = field(default_factory=dict)
    load_intensities: Callable[[], np.ndarray] | None = None

    def __post_init__(self) -> None:
        shape = self.grid.shape if self.channel_count == 1 else (*self.grid.shape, self.channel_count)
        validate_voxel_count(self.name, shape)
        if not is_invertible(self.grid.affine):
            raise InputError(f"{self.name}: its header has no usable spacing and orientation ({self.grid}).")


def compute_spacing(affine: np.ndarray) -> np.ndarray:
    """Return the length of a voxel along each of the three axes of `affine`."""
    return np.linalg.norm(affine[:3, :3], axis=0)


def is_invertible(affine: np.ndarray) -> bool:
    """Return whether `affine` is finite and its axes span three dimensions."""
    if not np.isfinite(affine).all():
        return False
    return bool(abs(np.linalg.det(affine)) > _MIN_DIRECTION_DETERMINANT * compute_spacing(affine).prod())


def is_sheared(affine: np.ndarray) -> bool:
    """Return whether the axes of `affine` are not orthogonal."""
    directions = affine[:3, :3] / compute_spacing(affine)
    return bool(np.abs(directions.T @ directions - np.eye(3)).max() > _MAX_ORTHOGONAL_COSINE)


def remove_shear(affine: np.ndarray) -> np.ndarray:
    """Return `affine` with its third axis along the slice normal, as ITK reads a series with a gantry tilt."""
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    normal *= np.sign(normal @ affine[:3, 2]) / np.linalg.norm(normal)
    result = affine.copy()
    result[:3, 2] = normal * compute_spacing(affine)[2]
    return result


def get_millimetres_per_unit(name: object, unit: str) -> float:
    """Return the length of `unit`, such as `microns`, in millimetres. Errors refer to the file as `name`."""
    key = unit.strip().casefold().replace("metre", "meter")
    if len(key) > 2:
        key = key.removesuffix("s")
    if key not in _MILLIMETRES_PER_UNIT:
        raise InputError(f"{name}: its length unit {unit!r} is not supported. Use m, cm, mm, um, nm or inch.")
    return _MILLIMETRES_PER_UNIT[key]


def create_multi_volume_error(name: object, shape: tuple[int, ...]) -> InputError:
    return InputError(
        f"{name}: is 4D ({format_shape(shape)}): a time series or several sequences, not one volume. "
        "Save the required volume as a separate file."
    )


def compute_alignment(source: LazyImage, target: Grid) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that maps (C, *source.grid.shape) to (C, *target.shape) without interpolation.

    The function flips, transposes and, for a cropped `source`, pads. Grids without world coordinates are matched by
    voxel index. `source` may also lie on the grid that ITK reads from the header of `target`.

    Raises:
        InputError: if the voxels of `source` do not coincide with those of `target`.
    """
    if not (source.grid.has_world_coordinates and target.has_world_coordinates):
        if source.grid.shape_3d != target.shape_3d:
            raise _create_mismatch_error(source, target, "the shapes differ")
        return lambda array: array.reshape(-1, *target.shape)

    alignments = []
    errors = []
    for affine in (target.affine, *_list_itk_affines(target)):
        try:
            alignments.append(_match_axes(source, target, affine))
        except InputError as error:
            errors.append(error)
    if not alignments:
        raise errors[0]
    if not alignments[0].is_identity_orientation and any(alignment.is_identity_orientation for alignment in alignments):
        raise InputError(
            f"{source.name}: its orientation is ambiguous. It fits both the sform and the qform of the image, "
            "in different voxel orders. Correct the image's header so that the two agree."
        )
    return alignments[0].apply


@dataclass(frozen=True, eq=False)
class _Alignment:
    source: LazyImage
    target: Grid
    flipped_axes: np.ndarray  # of the source
    axis_order: np.ndarray  # the source axis for each target axis
    start: np.ndarray  # the lowest target index that the source covers

    @property
    def is_identity_orientation(self) -> bool:
        return not self.flipped_axes.size and self.axis_order.tolist() == [0, 1, 2]

    def apply(self, array: np.ndarray) -> np.ndarray:
        array = array.reshape(-1, *self.source.grid.shape_3d)
        array = np.flip(array, tuple(self.flipped_axes + 1))
        array = array.transpose(0, *(self.axis_order + 1))
        if self.source.is_cropped:
            array = self._pad(array)
        return array.reshape(-1, *self.target.shape)

    def _pad(self, array: np.ndarray) -> np.ndarray:
        lower = np.clip(self.start, 0, self.target.shape_3d)
        upper = np.clip(self.start + array.shape[1:], lower, self.target.shape_3d)
        overlap = array[_create_slices(lower - self.start, upper - self.start)]
        if np.count_nonzero(overlap) != np.count_nonzero(array):
            raise _create_mismatch_error(self.source, self.target, "it marks voxels outside the image")
        padded = np.zeros((len(array), *self.target.shape_3d), array.dtype)
        padded[_create_slices(lower, upper)] = overlap
        return padded


def _list_itk_affines(grid: Grid) -> list[np.ndarray]:
    """Return the other affines that a label of `grid` may have if an ITK-based program saved it."""
    affines = [transform @ grid.affine for transform in grid.itk_transforms]
    if is_sheared(grid.affine):
        # A series reader takes the slice step as the distance between either the origins or the planes.
        between_origins = remove_shear(grid.affine)
        normal = between_origins[:3, 2] / grid.spacing[2]
        between_planes = between_origins.copy()
        between_planes[:3, 2] = normal * (normal @ grid.affine[:3, 2])
        # The NIfTI writer substitutes the nearest rotation.
        nearest_rotation = grid.affine.copy()
        nearest_rotation[:3, :3] = polar(grid.affine[:3, :3] / grid.spacing)[0] * grid.spacing
        affines += [between_origins, between_planes, nearest_rotation]
    return affines


def _match_axes(source: LazyImage, target: Grid, target_affine: np.ndarray) -> _Alignment:
    index_transform = np.linalg.solve(target_affine, source.grid.affine)
    target_axes = np.abs(index_transform[:3, :3]).argmax(axis=0)
    if len(set(target_axes)) < 3:
        raise _create_mismatch_error(source, target, "the orientations differ")
    axis_order = np.argsort(target_axes)
    shape = np.array(source.grid.shape_3d)
    if not source.is_cropped and tuple(shape[axis_order]) != target.shape_3d:
        raise _create_mismatch_error(source, target, "the shapes differ")

    signs = np.sign(index_transform[target_axes, range(3)])
    permutation = np.zeros((3, 3))
    permutation[target_axes, range(3)] = signs
    corners = np.array(list(itertools.product(*[(0, size - 1) for size in shape]))).T
    corner_errors = (index_transform[:3, :3] - permutation) @ corners
    if np.abs(corner_errors).max() > TOLERANCE_VOXELS:
        raise _create_mismatch_error(source, target, "the spacings or orientations differ")

    offset = index_transform[:3, 3:]
    start = (permutation @ corners + offset.round()).min(axis=1).astype(int)
    is_between_voxels = np.abs(corner_errors + offset - offset.round()).max() > TOLERANCE_VOXELS
    if is_between_voxels or (start.any() and not source.is_cropped):
        raise _create_mismatch_error(source, target, "the origins differ")
    return _Alignment(source, target, np.flatnonzero(signs < 0), axis_order, start)


def _create_mismatch_error(source: LazyImage, target: Grid, cause: str) -> InputError:
    return InputError(
        f"{source.name}: is not on the image's grid ({cause}). It has {source.grid}; the image has {target}."
    )


def _create_slices(lower: np.ndarray, upper: np.ndarray) -> tuple[slice, ...]:
    return (slice(None), *map(slice, lower, upper, strict=True))
