"""The axis order and spacing in which each of nnU-Net's readers presents a scan."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from monai.data import MetaTensor
from nibabel.orientations import io_orientation

from clms_monai.errors import InputError
from clms_monai.interop.nnunet.results import read_results_json
from clms_monai.io.geometry import Grid

_SLICE_SPACING_2D = 999.0  # nnU-Net's placeholder, relative to the pixel size
_SPACING_TOLERANCE = 2e-7  # relative; the rounding error of a float32 affine


@dataclass(frozen=True)
class ReaderView:
    """How an image (C, X, Y, Z) becomes the array (C, z, y, x) that a reader returns. A 2D image has Z = 1.

    Attributes:
        flips: the image's spatial axes that are reversed.
        order: the image's spatial axis for each axis of the array.
        spacing: the voxel size along each axis of the array, or None if the scan states none.
    """

    flips: tuple[int, ...]
    order: tuple[int, ...]
    spacing: tuple[float, ...] | None


def get_reader_view(image: MetaTensor, reader: str) -> ReaderView:
    """Return the view that the reader class `reader` has of `image` (C, X, Y[, Z]), whatever its file format."""
    grid = Grid.from_image(image)
    flips: tuple[int, ...] = ()
    order = (2, 1, 0)
    if reader.endswith("WithReorient") and image.ndim == 4 and grid.has_world_coordinates:
        world_axes, signs = io_orientation(grid.affine).T
        flips = tuple(np.flatnonzero(signs < 0).tolist())
        order = tuple(np.argsort(world_axes)[::-1].tolist())
    path = Path(image.meta.get("filename_or_obj", ""))
    if reader == "NaturalImage2DIO":
        return ReaderView(flips, order, (_SLICE_SPACING_2D, 1.0, 1.0))
    if reader == "Tiff3DIO" and path.suffix.lower() in (".tif", ".tiff"):
        return ReaderView(flips, order, _read_tiff_spacing(path))
    if not grid.spacing_known:
        return ReaderView(flips, order, None)
    spacing = _get_header_spacing(grid)
    if image.ndim == 3:
        spacing[2] = _SLICE_SPACING_2D * max(spacing[:2])
    return ReaderView(flips, order, tuple(spacing[axis] for axis in order))


def _get_header_spacing(grid: Grid) -> list[float]:
    """Remove the rounding error of an oblique affine. nnU-Net compares spacings exactly, and rounds sizes at ties."""
    spacing = grid.spacing
    if np.count_nonzero(grid.affine[:3, :3]) == 3:
        return spacing.tolist()
    decimal_spacing = np.array([float(f"{value:.5g}") for value in spacing])
    spacing = np.where(np.isclose(spacing, decimal_spacing, rtol=_SPACING_TOLERANCE, atol=0), decimal_spacing, spacing)
    first_equal_axes = np.isclose(spacing[:, None], spacing, rtol=_SPACING_TOLERANCE, atol=0).argmax(1)
    return spacing[first_equal_axes].astype(np.float32).tolist()


def _read_tiff_spacing(path: Path) -> tuple[float, ...] | None:
    """nnU-Net ignores the tags of `CASE_0000.tif`, and reads its spacing from `CASE.json`."""
    spacing_path = path.with_name(f"{path.stem.removesuffix('_0000')}.json")
    if not spacing_path.is_file():
        return None
    match read_results_json(spacing_path).get("spacing"):
        case [int() | float(), int() | float(), int() | float()] as spacing if min(spacing) > 0:
            return tuple(map(float, spacing))
        case spacing:
            raise InputError(f"{spacing_path}: spacing must be three positive numbers, got {spacing!r}.")
