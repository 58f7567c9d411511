"""Reading scans of any supported format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from clms_monai.errors import InputError
from clms_monai.io.cases import Case
from clms_monai.io.formats import suffixes
from clms_monai.io.formats.image_2d import open_image_2d
from clms_monai.io.formats.nifti import open_nifti
from clms_monai.io.geometry import Grid, LazyImage, compute_alignment
from clms_monai.redaction import get_logger

logger = get_logger(__name__)


def read_image(path: str | Path, *, series: str | None = None, fill_nan: float | None = None) -> MetaTensor:
    """Read a scan in the file's own axis order.

    Args:
        path: a file, or a directory of DICOM files.
        series: the DICOM series to read from a directory, by description, number or UID.
        fill_nan: the value for voxels that are NaN or infinite. Without it, such a scan is refused.

    Returns:
        A float32 tensor of shape (C, X, Y, Z) or (C, W, H) with an RAS affine. `meta["spacing_known"]` is false if
        the header states no voxel size. DICOM volumes have `meta["slice_axis"]`.
    """
    path = Path(path).expanduser()
    lazy_image = open_image(path, None if series is None else str(series))
    return _stack_channels([lazy_image], path, fill_nan)


def read_case(case: Case) -> MetaTensor:
    """Read a case as `read_image` does, with its sequences as channels on the grid of the first."""
    fill_nan_text = case.extra.get("fill_nan")
    try:
        fill_nan = float(fill_nan_text) if fill_nan_text else None
    except ValueError:
        raise InputError(f"case {case.id}: fill_nan must be a number, not {fill_nan_text!r}.") from None
    return _stack_channels(open_case(case), case.images[0], fill_nan)


def open_case(case: Case) -> list[LazyImage]:
    """Read the header of each of a case's sequences."""
    declared_channels = case.extra.get("channels")
    first_image = open_image(case.images[0], case.series, case.dicom_files, allow_channels=bool(declared_channels))
    if declared_channels and declared_channels != str(first_image.channel_count):
        raise InputError(
            f"{first_image.name}: should hold {declared_channels} channels, and holds {first_image.channel_count}."
        )
    lazy_images = [first_image]
    for sequence_number, path in enumerate(case.images[1:], start=2):
        lazy_images.append(open_image(path, case.extra.get(f"series_{sequence_number}")))
    return lazy_images


def open_image(
    path: Path, series: str | None = None, dicom_files: Sequence[Path] = (), *, allow_channels: bool = False
) -> LazyImage:
    """Read the header of a scan. If `allow_channels` is true, the fourth axis of a volume holds its channels."""
    validate_input_path(path)
    suffix = "" if path.is_dir() else suffixes.get_suffix(path)
    if suffix in suffixes.NIFTI:
        return open_nifti(path, allow_channels=allow_channels)
    if suffix in suffixes.IMAGES_2D:
        return open_image_2d(path)
    if suffix in suffixes.ITK:
        from clms_monai.io.formats.itk import open_itk

        return open_itk(path, allow_channels=allow_channels)
    if path.is_dir() or suffixes.is_dicom(path):
        from clms_monai.io.formats.dicom.scan import open_dicom

        return open_dicom(path, series, dicom_files)
    advice = "Unpack it first." if path.suffix.lower() in suffixes.ARCHIVES else f"Use one of {suffixes.FORMAT_NAMES}."
    raise InputError(f"{path}: is not in a format that can be read. {advice}")


def validate_input_path(path: Path) -> None:
    """Raise an InputError unless `path` is a directory or a non-empty file."""
    if not path.exists():
        raise InputError(f"{path}: no such file or directory.")
    if not path.is_dir() and not path.stat().st_size:
        raise InputError(f"{path}: the file is empty.")


def load_voxels(lazy_image: LazyImage) -> np.ndarray:
    """Log the assumptions about the header, and return the voxels, of shape (C, *spatial)."""
    _log_notices(lazy_image)
    return lazy_image.load()


def to_meta_tensor(array: np.ndarray, grid: Grid, path: Path) -> MetaTensor:
    """Wrap `array`, of shape (C, *grid.shape), without copying it."""
    metadata = {"filename_or_obj": str(path), "original_channel_dim": 0, **grid.to_metadata()}
    return MetaTensor(torch.from_numpy(array), affine=torch.tensor(grid.affine, dtype=torch.float64), meta=metadata)


def _log_notices(lazy_image: LazyImage) -> None:
    for notice in lazy_image.notices:
        logger.warning("%s: %s.", lazy_image.name, notice)


def _stack_channels(lazy_images: list[LazyImage], path: Path, fill_nan: float | None) -> MetaTensor:
    reference = lazy_images[0]
    alignments = [compute_alignment(lazy_image, reference.grid) for lazy_image in lazy_images]
    arrays = []
    for lazy_image, align in zip(lazy_images, alignments, strict=True):
        arrays.append(align(_load_intensities(lazy_image, fill_nan)))
    array = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    image = to_meta_tensor(np.ascontiguousarray(array), reference.grid, path)
    if reference.slice_axis is not None:
        image.meta["slice_axis"] = reference.slice_axis
    return image


def _load_intensities(lazy_image: LazyImage, fill_nan: float | None) -> np.ndarray:
    _log_notices(lazy_image)
    load = lazy_image.load_intensities or lazy_image.load
    array = _to_contiguous_float32(load())
    non_finite_count = array.size - np.count_nonzero(np.isfinite(array))
    if non_finite_count:
        if fill_nan is None:
            raise InputError(
                f"{lazy_image.name}: {non_finite_count} voxels are NaN or infinite. "
                "To replace them, give the value in a manifest column named fill_nan."
            )
        logger.warning("%s: replaced %d NaN or infinite voxels with %g.", lazy_image.name, non_finite_count, fill_nan)
        np.nan_to_num(array, copy=False, nan=fill_nan, posinf=fill_nan, neginf=fill_nan)
    if array.min() == array.max():
        logger.warning("%s: is constant: every voxel is %g.", lazy_image.name, array.flat[0])
    return array


def _to_contiguous_float32(stored: np.ndarray) -> np.ndarray:
    """Files store X fastest. Transposing one plane at a time keeps the working set in the CPU cache."""
    array = np.empty(stored.shape, np.float32)
    for row in range(stored.shape[2]):
        array[:, :, row] = stored[:, :, row].copy("K")
    return array
