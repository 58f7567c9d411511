"""Writing masks and probabilities on a scan's grid, and locating them by case id."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from clms_monai.errors import InputError
from clms_monai.io.cases import Case
from clms_monai.io.formats import suffixes
from clms_monai.io.formats.image_2d import write_png
from clms_monai.io.formats.nifti import open_nifti, write_nifti
from clms_monai.io.geometry import LPS_TO_RAS, Grid, compute_alignment
from clms_monai.io.images import open_case, validate_input_path
from clms_monai.io.label_layers import find_nonzero_values
from clms_monai.io.label_maps import IGNORE_LABEL
from clms_monai.io.validation import format_shape
from clms_monai.io.writing import atomic_path, to_file_name

PROBABILITIES_DIRECTORY_NAME = "probabilities"

_FORMAT_SUFFIXES = {"nifti": ".nii.gz", "nrrd": ".seg.nrrd", "dicom-seg": ".dcm", "png": ".png"}
_FORMAT_ALIASES = {
    **dict.fromkeys(("nifti", "nii", "niigz", "nifty"), "nifti"),
    **dict.fromkeys(("nrrd", "segnrrd", "slicer"), "nrrd"),
    **dict.fromkeys(("dicomseg", "dicom", "seg", "dcm", "dcmseg", "segdcm"), "dicom-seg"),
    "png": "png",
}
# Lossless formats come first, in case a directory holds one mask in several formats.
_SEARCH_ORDER = (*suffixes.VOLUMES, *suffixes.DICOM, *sorted(suffixes.IMAGES_2D, key=lambda suffix: "jp" in suffix))
_MAX_MASK_VALUE = 255


def parse_mask_format(text: str | None) -> str | None:
    """Return `nifti`, `nrrd`, `dicom-seg` or `png` for their usual spellings, and None for the default format."""
    key = re.sub(r"[^a-z]", "", str(text or "auto").lower())
    if key not in ("auto", *_FORMAT_ALIASES):
        raise InputError(f"format: {text!r} is unknown. Choose from {', '.join(_FORMAT_SUFFIXES)}.")
    return _FORMAT_ALIASES.get(key)


def validate_mask_format(case: Case, format: str | None) -> None:
    """Raise an InputError if `format` cannot store the mask of `case`. Only headers are read."""
    format = parse_mask_format(format)
    scan_path = case.images[0]
    if format == "png" and len(open_case(case)[0].grid.shape) > 2:
        raise InputError(f"case {case.id}: is a volume, so its mask cannot be a PNG. Write nifti or nrrd.")
    if format == "dicom-seg":
        validate_input_path(scan_path)
        if not (scan_path.is_dir() or suffixes.is_dicom(scan_path)):
            raise InputError(
                f"case {case.id}: {scan_path} is not DICOM, and a DICOM SEG must refer to its source series. "
                "Write nifti or nrrd."
            )
        from clms_monai.io.formats.dicom.seg_writer import read_source_scan

        read_source_scan(case)


def to_class_values(label: torch.Tensor, class_values: Sequence[int] | None) -> torch.Tensor:
    """Convert class indices, as `read_label` returns them, to the values that `write_mask` stores. Any shape."""
    result = label.clone()
    for class_index, value in enumerate(class_values or (), start=1):
        result[label == class_index] = value
    return result


def write_mask(
    mask: torch.Tensor | np.ndarray,
    *,
    like: MetaTensor,
    folder: Path,
    case: Case,
    classes: Sequence[str],
    format: str | None = None,
    class_values: Sequence[int] | None = None,
) -> Path:
    """Write a mask atomically, and return its path.

    Args:
        mask: (1, *spatial) or (*spatial) on the grid of `like`. It holds 0 and `class_values`, which are stored as is.
        like: the scan, as it was read.
        folder: the output directory.
        case: names the file, and identifies the source series of a DICOM SEG.
        classes: the class names.
        format: see `parse_mask_format`. Default: PNG for 2D image formats, otherwise NIfTI.
        class_values: the value of each class in `mask`. Default: 1, 2, 3…
    """
    grid = Grid.from_image(like)
    array = _to_uint8_array(mask, grid)
    validate_mask_format(case, format)
    is_image_2d = array.ndim == 2 and suffixes.get_suffix(_get_source_path(like)) not in suffixes.VOLUMES
    format = parse_mask_format(format) or ("png" if is_image_2d else "nifti")
    path = Path(folder) / f"{to_file_name(case.id)}{_FORMAT_SUFFIXES[format]}"
    input_paths = [input_path.resolve() for input_path in (*case.images, case.label) if input_path]
    if path.resolve() in input_paths:
        raise InputError(
            f"{path}: is an input of case {case.id}, and its mask would replace it. Choose another directory."
        )
    with atomic_path(path) as temporary_path:
        if format == "png":
            write_png(temporary_path, array, len(classes))
        elif format == "nifti":
            _write_nifti_like(temporary_path, array, like)
        elif format == "nrrd":
            from clms_monai.io.formats.seg_nrrd import write_seg_nrrd

            segments = _declare_segments(array, classes, class_values)
            write_seg_nrrd(temporary_path, array.reshape(grid.shape_3d), _get_viewer_affine(grid), segments)
        else:
            from clms_monai.io.formats.dicom.seg_writer import write_seg

            write_seg(temporary_path, array, case, _declare_segments(array, classes, class_values))
    return path


def find_masks(directory: str | Path, case_id: str) -> list[Path]:
    """Return the files in `directory` that are named after the case, in the formats that `read_label` reads."""
    stem = to_file_name(case_id)
    paths = []
    for suffix in _SEARCH_ORDER:
        candidates = (Path(directory) / f"{stem}{spelling}" for spelling in (suffix, suffix.upper()))
        if path := next(filter(Path.is_file, candidates), None):
            paths.append(path)
    return paths


def find_mask(directory: str | Path, case_id: str) -> Path | None:
    """Return the first result of `find_masks`, or None."""
    return next(iter(find_masks(directory, case_id)), None)


def write_probabilities(
    probabilities: torch.Tensor | np.ndarray, *, like: MetaTensor, directory: Path, case: Case
) -> Path:
    """Write (classes, *spatial), without the background, as float32 NIfTI. Several classes form a fourth axis."""
    array = np.moveaxis(torch.as_tensor(probabilities).detach().float().cpu().numpy(), 0, -1)
    grid = Grid.from_image(like)
    if array.shape[:-1] != grid.shape:
        raise ValueError(
            f"The probabilities have shape {format_shape(array.shape[:-1])}, and the scan {format_shape(grid.shape)}."
        )
    array = array[..., 0] if array.shape[-1] == 1 else array.reshape(*grid.shape_3d, -1)
    path = get_probabilities_path(directory, case.id)
    with atomic_path(path) as temporary_path:
        _write_nifti_like(temporary_path, array, like)
    return path


def read_probabilities(directory: str | Path, case_id: str, *, like: MetaTensor) -> torch.Tensor | None:
    """Read the output of `write_probabilities` as (classes, *spatial) on the grid of `like`; None if there is none."""
    path = get_probabilities_path(directory, case_id)
    if not path.is_file():
        return None
    header = open_nifti(path, allow_channels=True)
    align = compute_alignment(header, Grid.from_image(like))
    return torch.from_numpy(np.ascontiguousarray(align(header.load()), np.float32))


def _to_uint8_array(mask: torch.Tensor | np.ndarray, grid: Grid) -> np.ndarray:
    array = torch.as_tensor(mask).cpu().numpy()
    if array.shape not in (grid.shape, (1, *grid.shape)):
        raise ValueError(f"The mask has shape {format_shape(array.shape)}, and the scan {format_shape(grid.shape)}.")
    result = array.astype(np.uint8, copy=False)
    if array.dtype != np.uint8 and not np.array_equal(result, array):
        raise InputError(f"mask: expected integers from 0 to {_MAX_MASK_VALUE}, got {array[result != array][0]}.")
    return result.reshape(grid.shape)


def _declare_segments(array: np.ndarray, classes: Sequence[str], class_values: Sequence[int] | None) -> dict[int, str]:
    """Return the segment name of each class value, and of every other value in `array`."""
    segments = dict(zip(class_values or range(1, len(classes) + 1), classes, strict=True))
    for value in find_nonzero_values(array):
        segments.setdefault(value, "ignore" if value == IGNORE_LABEL else f"Segment_{value}")
    return segments


def get_probabilities_path(directory: str | Path, case_id: str) -> Path:
    """Return the path of a case's probability map in the prediction directory `directory`."""
    return Path(directory) / PROBABILITIES_DIRECTORY_NAME / f"{to_file_name(case_id)}.nii.gz"


def _get_source_path(image: MetaTensor) -> Path:
    return Path(image.meta.get("filename_or_obj", ""))


def _get_viewer_affine(grid: Grid) -> np.ndarray:
    """Return the affine to store. Slicer and ITK-SNAP give an image without spacing the identity in LPS."""
    return grid.affine if grid.spacing_known else LPS_TO_RAS


def _write_nifti_like(path: Path, array: np.ndarray, like: MetaTensor) -> None:
    grid = Grid.from_image(like)
    source_path = _get_source_path(like)
    template_path = None
    if suffixes.get_suffix(source_path) in suffixes.NIFTI:
        # The scan's header applies only if `like` has not been resampled or reoriented since it was read.
        source_affine = open_nifti(source_path, allow_channels=True).grid.affine
        template_path = source_path if np.array_equal(source_affine, grid.affine) else None
    write_nifti(path, array, _get_viewer_affine(grid), template_path)
