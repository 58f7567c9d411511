"""The grid of DICOM frames, from their positions. Instance numbers, file names and slice thickness are not used."""

from collections.abc import Sequence

import numpy as np

from clms_monai.errors import InputError
from clms_monai.io.formats.dicom.files import Frame
from clms_monai.io.geometry import LPS_TO_RAS, Grid
from clms_monai.io.validation import format_shape, format_truncated_list

POSITION_TOLERANCE_MM = 0.015
_POSITION_ROUNDING_MM = 0.1  # some scanners write positions with one decimal
_COSINE_TOLERANCE = 2e-3
_SPACING_RELATIVE_TOLERANCE = 1e-3
_MIN_REPORTED_TILT_DEGREES = 0.5


def get_plane_axes(name: str, frames: Sequence[Frame]) -> np.ndarray:
    """Return a 3 x 3 matrix in LPS whose columns are the step along a row, the step down a column and the unit normal.

    Raises:
        InputError: if `frames` differ in orientation, size or pixel spacing. It refers to the series as `name`.
    """
    orientations = np.array([frame.orientation for frame in frames])
    if np.ptp(orientations, axis=0).max() > _COSINE_TOLERANCE:
        outliers = _format_outliers(frames, orientations, _COSINE_TOLERANCE / 2)
        raise InputError(
            f"{name}: its slices have mixed orientations, so they are not one volume: {outliers}. Export one stack."
        )
    sizes = [(frame.header.Columns, frame.header.Rows) for frame in frames]
    if len(set(sizes)) > 1:
        distinct_sizes = format_truncated_list(map(format_shape, sorted(set(sizes))))
        outliers = _format_outliers(frames, np.array(sizes), 0)
        raise InputError(f"{name}: its slices differ in size ({distinct_sizes}): {outliers}.")
    frames_without_spacing = [frame for frame in frames if frame.spacing is None]
    if frames_without_spacing:
        raise InputError(f"{name}: these slices have no pixel spacing: {format_frames(frames_without_spacing)}.")
    spacings = np.array([frame.spacing for frame in frames])
    if not np.allclose(spacings, spacings[0], rtol=_SPACING_RELATIVE_TOLERANCE):
        outliers = _format_outliers(frames, spacings, _SPACING_RELATIVE_TOLERANCE * spacings.min() / 2)
        raise InputError(f"{name}: its slices differ in pixel spacing: {outliers}.")
    directions = orientations[0] / np.linalg.norm(orientations[0], axis=1, keepdims=True)
    normal = np.cross(*directions)
    return np.column_stack([directions.T * spacings[0], normal / np.linalg.norm(normal)])


def stack_frames(name: str, frames: Sequence[Frame]) -> tuple[list[Frame], Grid, tuple[str, ...]]:
    """Return `frames` sorted along their normal, their grid, and notices. Raise unless they form a regular volume."""
    axes = get_plane_axes(name, frames)
    normal = axes[:, 2]
    positions = np.array([frame.position for frame in frames])
    order = np.argsort(positions @ normal, kind="stable")
    sorted_frames = [frames[index] for index in order]
    positions = positions[order]
    notices = []
    if len(frames) == 1:
        step = normal * frames[0].nominal_slice_distance
        notices.append("is a single slice. For a whole series, give its directory")
    else:
        _validate_slice_distances(name, sorted_frames, positions @ normal)
        _validate_in_plane_offsets(name, sorted_frames, positions, axes)
        step = (positions[-1] - positions[0]) / (len(frames) - 1)
        normal_step = normal * (step @ normal)
        if np.linalg.norm(step - normal_step) * (len(frames) - 1) < POSITION_TOLERANCE_MM:
            step = normal_step  # this shear is a rounding error
        tilt = np.degrees(np.arctan2(np.linalg.norm(step - normal_step), step @ normal))
        if tilt > _MIN_REPORTED_TILT_DEGREES:
            notices.append(f"its slices are sheared by {tilt:.1f} degrees (gantry tilt); the mask keeps that shear")
    return sorted_frames, create_grid(frames[0], axes, step, positions[0], len(frames)), tuple(notices)


def create_grid(frame: Frame, axes: np.ndarray, step: np.ndarray, origin: np.ndarray, slice_count: int) -> Grid:
    """Return the grid of slices like `frame`. `axes` is from `get_plane_axes`; `step` and `origin` are in LPS."""
    affine = np.eye(4)
    affine[:3] = np.column_stack([axes[:, :2], step, origin])
    return Grid((frame.header.Columns, frame.header.Rows, slice_count), LPS_TO_RAS @ affine)


def create_2d_grid(frame: Frame) -> Grid:
    """Return the grid of a frame without a patient position, such as a radiograph or a photograph."""
    shape = (frame.header.Columns, frame.header.Rows)
    if frame.spacing is None:
        return Grid(shape, np.eye(4), spacing_known=False)
    return Grid(shape, LPS_TO_RAS @ np.diag([*frame.spacing, 1, 1]))


def format_frames(frames: Sequence[Frame]) -> str:
    """Return the file names of the first few `frames`, for a message."""
    return format_truncated_list(frames, 5)


def _format_outliers(frames: Sequence[Frame], values: np.ndarray, tolerance: float) -> str:
    """Name the frames whose `values`, of shape (len(frames), ...), differ from those of the most typical frame."""
    values = values.reshape(len(frames), -1)
    typical_index = int(np.abs(values - np.median(values, axis=0)).max(axis=1).argmin())
    is_outlier = np.abs(values - values[typical_index]).max(axis=1) > tolerance
    outliers = [frames[index] for index in np.flatnonzero(is_outlier).tolist()]
    return f"compare {format_frames(outliers)} with {frames[typical_index]}"


def _validate_slice_distances(name: str, frames: Sequence[Frame], locations: np.ndarray) -> None:
    """Raise unless the sorted `locations` along the normal are distinct and evenly spaced."""
    distances = np.diff(locations)
    duplicate_indices = np.flatnonzero(distances <= POSITION_TOLERANCE_MM)
    if duplicate_indices.size:
        index = int(duplicate_indices[0])
        raise InputError(
            f"{name}: has {len(frames)} slices at {len(frames) - duplicate_indices.size} positions: a time series, "
            f"several echoes or b-values, or repeated slices, and not one volume. {frames[index]} and "
            f"{frames[index + 1]} have the same position. Export the required volume as a separate series."
        )
    median_distance = np.sort(distances)[(len(distances) - 1) // 2]
    tolerance = np.clip(_POSITION_ROUNDING_MM, 0.03 * median_distance, 0.2 * median_distance)
    if np.abs(locations - np.linspace(locations[0], locations[-1], len(locations))).max() > tolerance:
        index = np.abs(distances - median_distance).argmax()
        raise InputError(
            f"{name}: its slices are unevenly spaced: there is a gap from {round(locations[index], 2):zg} to "
            f"{round(locations[index + 1], 2):zg} mm, between {frames[index]} and {frames[index + 1]}, where most are "
            f"{round(median_distance, 2):g} mm apart. Slices may be missing; export the series again."
        )


def _validate_in_plane_offsets(name: str, frames: Sequence[Frame], positions: np.ndarray, axes: np.ndarray) -> None:
    """Raise unless the sorted `positions` lie on a straight line."""
    in_plane_positions = positions @ axes[:, :2] / np.linalg.norm(axes[:, :2], axis=0)
    expected_positions = np.linspace(in_plane_positions[0], in_plane_positions[-1], len(frames))
    if np.abs(in_plane_positions - expected_positions).max() > 2 * _POSITION_ROUNDING_MM:
        steps = np.diff(in_plane_positions, axis=0)
        index = np.abs(steps - np.median(steps, axis=0)).max(axis=1).argmax()
        raise InputError(
            f"{name}: its slices are shifted against each other within their planes, most of all {frames[index]} "
            f"and {frames[index + 1]}."
        )
