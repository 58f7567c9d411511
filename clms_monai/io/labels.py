"""Reading masks in any format as class indices on a scan's grid."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from monai.data import MetaTensor

from clms_monai.errors import InputError
from clms_monai.io.cases import Case
from clms_monai.io.class_matching import ClassMatcher
from clms_monai.io.formats import suffixes
from clms_monai.io.formats.image_2d import open_image_2d
from clms_monai.io.geometry import Grid, LazyImage, compute_alignment
from clms_monai.io.images import load_voxels, open_image, to_meta_tensor, validate_input_path
from clms_monai.io.label_images import (
    decode_colours,
    get_grey_level_map,
    has_edge_artifacts,
    parse_colour,
    threshold_binary_mask,
)
from clms_monai.io.label_layers import find_nonzero_values, flatten_layers, validate_nested
from clms_monai.io.label_maps import IGNORE_LABEL, parse_label_map
from clms_monai.io.validation import format_truncated_list

__all__ = ["IGNORE_LABEL", "open_label", "read_case_label", "read_label", "read_label_layers"]

_INTEGER_TOLERANCE = 0.01  # the maximum distance of a stored float from the nearest integer
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_BINARY_MAP_KEYS = {0, 255, "black", "white", "#000000", "#ffffff"}


def read_label(
    path: str | Path,
    *,
    like: MetaTensor | None = None,
    classes: Sequence[str] | int | None = None,
    label_map: Mapping | str | None = None,
    ignore_value: int | None = None,
    class_values: Sequence[int] | None = None,
    label_names: Mapping[int, str] | None = None,
) -> MetaTensor:
    """Read a mask as one label map.

    Where one segment lies inside another, its voxels get the inner class. Any other overlap is an error.

    Args:
        path: a mask in any image format, a Slicer segmentation or a DICOM SEG.
        like: the scan. The mask is aligned to its grid by world position; a mask on another grid is an error.
        classes: the names of the foreground classes, to which named segments are matched, or their count.
        label_map: assigns values, colours or segment names to classes; see `parse_label_map`.
        ignore_value: the stored value of voxels that are not annotated.
        class_values: the stored value of each class in the model's own masks. Default: 1, 2, 3…
        label_names: the names of the stored values, for a file that has none of its own.

    Returns:
        uint8, (1, *spatial): 0 for the background, class indices from 1, and `IGNORE_LABEL` for ignored voxels.
    """
    path = Path(path).expanduser()
    matcher = ClassMatcher(
        classes=classes, label_map=parse_label_map(label_map), class_values=class_values, ignore_value=ignore_value
    )
    grid = None if like is None else Grid.from_image(like)
    layers, header = read_label_layers(path, grid, matcher, label_names)
    validate_nested(layers, header.name, matcher.class_names)
    return to_meta_tensor(np.ascontiguousarray(flatten_layers(layers)), grid or header.grid, path)


def read_case_label(
    case: Case,
    *,
    like: MetaTensor | None = None,
    classes: Sequence[str] | int | None = None,
    label_map: Mapping | str | None = None,
    class_values: Sequence[int] | None = None,
) -> MetaTensor:
    """Read `case.label` as `read_label` does, with the value names and the ignore value of the case's data set."""
    if case.label is None:
        raise InputError(f"case {case.id}: has no label.")
    return read_label(
        case.label,
        like=like,
        classes=classes,
        label_map=label_map,
        ignore_value=case.ignore_value,
        class_values=class_values,
        label_names=case.label_names,
    )


def read_label_layers(
    path: Path, grid: Grid | None, matcher: ClassMatcher, label_names: Mapping[int, str] | None = None
) -> tuple[np.ndarray, LazyImage]:
    """Read a mask and keep overlapping segments whole.

    Returns:
        The uint8 layers (layers, *spatial) on `grid`, as `label_layers` defines them, and the mask's header.
    """
    has_colour_keys = any(parse_colour(key) is not None for key in matcher.label_map)
    header = open_label(path, grid, as_colours=has_colour_keys)
    align = compute_alignment(header, grid or header.grid)
    # A mask that is aligned with its scan confirms its header, so the header's notices are not logged.
    array = load_voxels(header) if grid is None else header.load()
    if suffixes.get_suffix(path) in suffixes.IMAGES_2D:
        array = _remove_edge_artifacts(array, path, matcher)
    array = _round_to_integers(array, header.name)

    label_map = matcher.label_map
    if len(array) == 3 and not header.segments:
        array, label_map = decode_colours(array, label_map, header.name, matcher.map_parameter)
    if not header.segments:
        label_map = get_grey_level_map(label_map) | label_map
    matcher = replace(matcher, label_map=label_map)

    values = find_nonzero_values(array)
    if label_map.get(0) and not header.segments:  # as in a mask that is black on white
        values.insert(0, 0)
    class_indices = matcher.match_values(header.name, values, header.segments or label_names or {})
    return align(_replace_values(array, class_indices)), header


def open_label(path: Path, grid: Grid | None, *, as_colours: bool = False) -> LazyImage:
    """Read the header of a mask in any format.

    Args:
        path: the mask.
        grid: the grid of its scan, if known.
        as_colours: whether a palette image yields its colours instead of its indices.
    """
    validate_input_path(path)
    suffix = "" if path.is_dir() else suffixes.get_suffix(path)
    if suffix in suffixes.IMAGES_2D:
        return open_image_2d(path, as_indices=not as_colours)
    if suffix in suffixes.NRRD:
        from clms_monai.io.formats.seg_nrrd import open_nrrd_label  # SimpleITK is slow to import

        return open_nrrd_label(path, grid)
    if path.is_dir() or suffixes.is_dicom(path):
        from clms_monai.io.formats.dicom.seg_reader import open_dicom_label

        return open_dicom_label(path, grid)
    return open_image(path)


def _remove_edge_artifacts(array: np.ndarray, path: Path, matcher: ClassMatcher) -> np.ndarray:
    """Threshold a binary mask that compression or resizing has altered. Return any other mask unchanged."""
    is_binary_task = (matcher.class_count or 1) == 1
    if suffixes.get_suffix(path) in _JPEG_SUFFIXES:
        if not is_binary_task:
            raise InputError(
                f"{path}: JPEG is lossy, so it cannot store {matcher.class_count} classes. Save the masks as PNG."
            )
        thresholded = threshold_binary_mask(array)
        if thresholded is None:
            raise InputError(f"{path}: a JPEG mask must be black and white. Save the masks as PNG.")
        return thresholded
    has_assigned_levels = matcher.ignore_value is not None or not set(matcher.label_map) <= _BINARY_MAP_KEYS
    if not is_binary_task or has_assigned_levels or array.dtype != np.uint8 or not has_edge_artifacts(array):
        return array
    thresholded = threshold_binary_mask(array)
    return array if thresholded is None else thresholded


def _round_to_integers(array: np.ndarray, file_name: str) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    rounded = np.rint(array)
    is_integer = np.isfinite(array) & np.isclose(array, rounded, rtol=0, atol=_INTEGER_TOLERANCE)
    if not is_integer.all():
        examples = format_truncated_list((f"{value:g}" for value in np.unique(array[~is_integer])), 5)
        raise InputError(
            f"{file_name}: its values are not whole numbers ({examples}). "
            "It may be a probability map, or resampled with interpolation."
        )
    return rounded.clip(-(2**30), 2**30).astype(np.int32)


def _replace_values(array: np.ndarray, class_indices: Mapping[int, int]) -> np.ndarray:
    """Return `array` as uint8 class indices. `class_indices` has an entry for every value, except perhaps 0."""
    changes = {value: class_index for value, class_index in class_indices.items() if value != class_index}
    result = array.astype(np.uint8, copy=bool(changes))
    for value, class_index in changes.items():
        np.copyto(result, np.uint8(class_index), where=array == value)
    return result
