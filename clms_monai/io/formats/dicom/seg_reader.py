"""Reading DICOM SEG as a label."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset

from clms_monai.errors import InputError
from clms_monai.io.filesystem import list_files
from clms_monai.io.formats.dicom.files import (
    Frame,
    get_object_type,
    read_frames,
    read_header,
    read_pixels,
    translate_dicom_errors,
)
from clms_monai.io.formats.dicom.geometry import POSITION_TOLERANCE_MM, create_2d_grid, create_grid, get_plane_axes
from clms_monai.io.formats.dicom.scan import open_dicom
from clms_monai.io.formats.dicom.series import index_files
from clms_monai.io.formats.suffixes import filter_dicom_files
from clms_monai.io.geometry import LPS_TO_RAS, TOLERANCE_VOXELS, Grid, LazyImage
from clms_monai.io.redaction import extract_phi_tokens
from clms_monai.io.validation import validate_voxel_count
from clms_monai.redaction import redact_path

LABEL_VALUE_PREFIX = "Label value: "  # starts the SegmentDescription of a segment whose value is not its number


def open_dicom_label(path: Path, target: Grid | None) -> LazyImage:
    """Read the header of a SEG, of the one SEG in a directory, or of a mask stored as plain DICOM images.

    Args:
        path: the file or directory.
        target: the grid of the scan, if known.
    """
    if path.is_dir():
        files = filter_dicom_files(list_files(path))
        seg_paths = [file for series_files in index_files(files).segmentations.values() for file in series_files]
        if len(seg_paths) > 1:
            raise InputError(f"{path}: holds {len(seg_paths)} DICOM SEG files. Name one of them as the label.")
        if not seg_paths:
            return open_dicom(path, None, files if len(files) == 1 else ())
        path = seg_paths[0]
    with translate_dicom_errors(path):
        header = read_header(path)
        if get_object_type(header) == "SEG":
            return _open_seg(path, header, target)
        return open_dicom(path, None, ())


def _open_seg(path: Path, header: Dataset, target: Grid | None) -> LazyImage:
    name = redact_path(path, extract_phi_tokens(header))
    frames = read_frames(name, path, header)
    has_positions = all(frame.has_position for frame in frames)
    if has_positions:
        grid, slice_indices = _fit_grid(name, frames, target)
    else:
        grid = create_2d_grid(frames[0])
        slice_indices = [0] * len(frames)
    label_values = _get_label_values(header)
    segments = {
        label_values[int(item.SegmentNumber)]: str(item.get("SegmentLabel") or "") for item in header.SegmentSequence
    }

    def load_layers() -> np.ndarray:
        with translate_dicom_errors(name):
            planes = _read_planes(name, path, header)
            layers = [np.zeros(grid.shape_3d, np.uint16)]
            for frame, plane, slice_index in zip(frames, planes.transpose(0, 2, 1), slice_indices, strict=True):
                is_foreground = plane > 0
                # A frame goes to the first layer in which it overlaps no other segment.
                layer = next((layer for layer in layers if not layer[..., slice_index][is_foreground].any()), None)
                if layer is None:
                    validate_voxel_count(name, (*grid.shape, len(layers) + 1))
                    layer = np.zeros_like(layers[0])
                    layers.append(layer)
                if header.SegmentationType == "LABELMAP":
                    layer[..., slice_index][is_foreground] = plane[is_foreground]
                else:
                    layer[..., slice_index][is_foreground] = _get_frame_value(frame, label_values)
        return np.stack(layers).reshape(-1, *grid.shape)

    return LazyImage(name, grid, load_layers, is_cropped=has_positions, segments=segments)


def _get_label_values(header: Dataset) -> dict[int, int]:
    """Return the label value of each segment number: the value that `write_seg` recorded, or the number itself."""
    values = {}
    for item in header.SegmentSequence:
        recorded = re.fullmatch(rf"{LABEL_VALUE_PREFIX}(\d{{1,3}})", str(item.get("SegmentDescription", "")))
        values[int(item.SegmentNumber)] = int(recorded[1] if recorded else item.SegmentNumber)
    # An editor can add segments and keep the descriptions, so recorded values may collide with new numbers.
    if header.SegmentationType == "LABELMAP" or len(set(values.values())) < len(values):
        return {number: number for number in values}
    return values


def _get_frame_value(frame: Frame, label_values: Mapping[int, int]) -> int:
    number = int(frame.get_functional_group("SegmentIdentificationSequence").ReferencedSegmentNumber)
    return label_values.get(number, number)


def _read_planes(name: str, path: Path, header: Dataset) -> np.ndarray:
    """Return the stored values as (frames, rows, columns)."""
    planes = read_pixels(path, header)[..., 0]
    if header.SegmentationType == "FRACTIONAL" and ((planes > 0) & (planes < header.MaximumFractionalValue)).any():
        raise InputError(f"{name}: is a fractional SEG: its values are fractions, not labels. Threshold it.")
    return planes


def _fit_grid(name: str, frames: Sequence[Frame], target: Grid | None) -> tuple[Grid, list[int]]:
    """Return a grid that contains all `frames`, and the slice index of each frame."""
    axes = get_plane_axes(name, frames)
    normal = axes[:, 2]
    positions = np.array([frame.position for frame in frames])
    origin = positions[(positions @ normal).argmin()]
    step = _compute_slice_step(frames[0], positions, normal, target)
    indices = np.linalg.solve(np.column_stack([axes[:, :2], step]), (positions - origin).T)
    slice_indices = indices[2].round()
    if np.abs(indices - np.outer([0, 0, 1], slice_indices)).max() > 2 * TOLERANCE_VOXELS:
        expected = "the image's slices" if target else "one grid"
        raise InputError(f"{name}: its frames do not lie on {expected}.")
    grid = create_grid(frames[0], axes, step, origin, int(slice_indices.max()) + 1)
    return grid, slice_indices.astype(int).tolist()


def _compute_slice_step(frame: Frame, positions: np.ndarray, normal: np.ndarray, target: Grid | None) -> np.ndarray:
    """Return the LPS vector between adjacent slices. A SEG may omit empty frames, so `target` takes precedence."""
    if target is not None and target.has_world_coordinates:
        axis_steps = (LPS_TO_RAS @ target.affine)[:3, :3]
        step = axis_steps[:, np.abs(normal @ axis_steps / target.spacing).argmax()]
        return step * np.sign(step @ normal)
    offsets = positions @ normal
    if np.ptp(offsets) <= POSITION_TOLERANCE_MM:
        return normal * frame.nominal_slice_distance
    gaps = np.diff(np.sort(offsets))
    spacing = gaps[gaps > POSITION_TOLERANCE_MM].min()
    # A declared spacing far below the smallest gap means that frames were omitted between every two stored ones.
    has_declared_spacing = "SpacingBetweenSlices" in frame.get_functional_group("PixelMeasuresSequence")
    if has_declared_spacing and frame.nominal_slice_distance < 0.6 * spacing:
        spacing = frame.nominal_slice_distance
    return (positions[offsets.argmax()] - positions[offsets.argmin()]) / round(np.ptp(offsets) / spacing)
