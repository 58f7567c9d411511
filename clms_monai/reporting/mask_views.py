"""One predicted mask on its scan: every slice of the mask, and a section in each of the other two planes."""

import math
from dataclasses import dataclass

import numpy as np
from monai.data import MetaTensor
from nibabel.orientations import io_orientation

from clms_monai.io.geometry import Grid
from clms_monai.reporting import drawing, viewer
from clms_monai.transforms.orient import Reorientation

_PLANE_NAMES = ("Sagittal", "Coronal", "Axial")  # by the RAS axis of the plane's normal
_MARGIN_SLICE_COUNT = 2  # beyond each end of the mask, where a missed part of the organ would be
_MIN_SIDE_PIXELS = 192  # rather than reduce the resolution further, slices are omitted
_MAX_SIDE_PIXELS = 2048
_SCALE_SAFETY_FACTOR = 0.95
_WINDOW_SAMPLE_COUNT = 200_000
_MAX_CT_AIR_HU = -500  # a volume whose darkest voxels are below this is taken to be a CT
_SOFT_TISSUE_WINDOW_HU = (-160.0, 240.0)

type _Window = tuple[float, float]  # the intensities that are shown as black and as white


@dataclass(frozen=True)
class Section:
    """An uncropped section across the slices.

    Attributes:
        are_slices_rows: whether a slice is a row of this section, instead of a column.
    """

    plane_name: str
    size: drawing.Size
    scan_uri: str
    overlay_uri: str
    orientation_labels: str
    are_slices_rows: bool


@dataclass(frozen=True)
class MaskViews:
    """The rendered views of a case.

    Attributes:
        slice_positions: the position of each of the stack's frames in a section, from 0 (top or left) to 1.
        sections: two for a volume of several slices, otherwise none.
        resolution_fraction: the resolution of the slices, relative to the scan's.
        omitted_slice_count: the number of slices that contain foreground and are not in `stack`.
    """

    plane_name: str
    stack: viewer.SliceStack
    slice_positions: list[float]
    sections: list[Section]
    resolution_fraction: float
    omitted_slice_count: int


def build_mask_views(scan: MetaTensor, labels: np.ndarray, max_bytes: int) -> MaskViews:
    """Render the slices around the mask at the scan's resolution.

    To stay within `max_bytes` of data URIs, the resolution is reduced first, and then slices are omitted evenly.

    Args:
        scan: of shape (C, X, Y[, Z]). Its first channel is shown, unless it is a 2D RGB image.
        labels: class indices of shape (X, Y[, Z]).
        max_bytes: the size limit. The initial slice and the sections are included regardless.
    """
    renderer = _Renderer(scan, labels)
    has_foreground = renderer.slice_areas > 0
    initial_index = int(renderer.slice_areas.argmax()) if has_foreground.any() else len(has_foreground) // 2
    candidate_range = _get_slice_range(has_foreground)
    prioritised_indices = viewer.sort_slices_by_priority(initial_index, has_foreground)
    candidates = [index for index in prioritised_indices if index in candidate_range]

    side_pixels = max(renderer.crop_shape)
    min_scale = min(1, _MIN_SIDE_PIXELS / side_pixels)
    scale = min(1, _MAX_SIDE_PIXELS / side_pixels)
    while True:
        sections = renderer.render_sections(scale)
        initial_frame = renderer.render_frame(initial_index, scale)
        # The page holds the initial frame twice: as an image, and in the list of frames.
        byte_count = 2 * initial_frame.byte_count
        byte_count += sum(len(section.scan_uri) + len(section.overlay_uri) for section in sections)
        estimated_bytes = byte_count + (len(candidates) - 1) * initial_frame.byte_count
        if estimated_bytes <= max_bytes or scale == min_scale:
            break
        scale = max(min_scale, scale * _SCALE_SAFETY_FACTOR * math.sqrt(max_bytes / estimated_bytes))

    frames = {initial_index: initial_frame}
    for index in candidates[1:]:
        frame = renderer.render_frame(index, scale)
        byte_count += frame.byte_count
        if byte_count > max_bytes:
            break
        frames[index] = frame
    indices = sorted(frames, key=lambda index: frames[index].slice_number)
    return MaskViews(
        plane_name=renderer.get_plane_name(2),
        stack=renderer.create_stack([frames[index] for index in indices], indices.index(initial_index)),
        slice_positions=[round((index + 0.5) / len(has_foreground), 4) for index in indices],
        sections=sections,
        resolution_fraction=scale,
        omitted_slice_count=int(has_foreground.sum() - has_foreground[indices].sum()),
    )


class _Renderer:
    """Holds views, not copies, of a scan and its labels with the axes (rows, columns, slices)."""

    def __init__(self, scan: MetaTensor, labels: np.ndarray) -> None:
        self._grid = Grid.from_image(scan)
        self._is_volume = scan.ndim == 4
        self._has_orientation = self._is_volume and self._grid.has_world_coordinates
        reorientation = Reorientation.from_image(scan, "axial")
        self._scan_axes = (*reorientation.order, 2)[:3]
        self._is_slice_order_reversed = self._scan_axes[2] in reorientation.flips
        self._world_axes = io_orientation(self._grid.affine)[self._scan_axes, 0].astype(int)
        self._spacing = self._grid.spacing[list(self._scan_axes)] if self._grid.spacing_known else np.ones(3)

        def reorient(array: np.ndarray) -> np.ndarray:
            return np.atleast_3d(np.flip(array, reorientation.flips).transpose(reorientation.order))

        is_rgb = not self._is_volume and len(scan) == 3
        self._channels = [reorient(channel) for channel in scan.as_tensor().numpy(force=True)[: 3 if is_rgb else 1]]
        self._labels = reorient(labels)
        foreground = self._labels > 0
        self._column_depths = foreground.sum(axis=2, dtype=np.int32)
        self.slice_areas = foreground.sum(axis=(0, 1), dtype=np.int32)
        self._crop = viewer.compute_crop(self._column_depths > 0) if self._is_volume else (slice(None), slice(None))
        self.crop_shape = self._column_depths[self._crop].shape
        self._slice_window, self._section_window = self._compute_windows(is_rgb)

    def get_plane_name(self, normal_axis: int) -> str:
        if self._has_orientation:
            return _PLANE_NAMES[self._world_axes[normal_axis]]
        if not self._is_volume:
            return ""
        return "Slice" if normal_axis == 2 else "Section"

    def render_frame(self, index: int, scale: float) -> viewer.SliceFrame:
        slice_number = len(self.slice_areas) - index if self._is_slice_order_reversed else index + 1
        scan_uri, overlay_uri = self._render_plane((*self._crop, index), (0, 1), self._slice_window, scale)
        return viewer.SliceFrame(slice_number, scan_uri, [overlay_uri])

    def render_sections(self, scale: float) -> list[Section]:
        """Render the row and the column of the slices that contain the most foreground."""
        if len(self.slice_areas) == 1:
            return []
        sections = []
        for normal_axis, in_plane_axis in ((0, 1), (1, 0)):
            areas = self._column_depths.sum(axis=in_plane_axis)
            selection: list[slice | int] = [slice(None)] * 3
            selection[normal_axis] = int(areas.argmax()) if areas.any() else len(areas) // 2
            are_slices_rows = bool(self._world_axes[2] > self._world_axes[in_plane_axis])
            axes = (2, in_plane_axis) if are_slices_rows else (in_plane_axis, 2)
            size = self._compute_display_size(tuple(self._labels.shape[axis] for axis in axes), axes)
            scan_uri, overlay_uri = self._render_plane(tuple(selection), axes, self._section_window, scale)
            name = self.get_plane_name(normal_axis)
            sections.append(
                Section(name, size, scan_uri, overlay_uri, self._get_orientation_labels(axes), are_slices_rows)
            )
        return sections

    def create_stack(self, frames: list[viewer.SliceFrame], initial_index: int) -> viewer.SliceStack:
        width_mm = self.crop_shape[1] * self._spacing[1]
        return viewer.SliceStack(
            frames=frames,
            initial_index=initial_index,
            slice_count=len(self.slice_areas),
            size=self._compute_display_size(self.crop_shape, (0, 1)),
            orientation_labels=self._get_orientation_labels((0, 1)),
            scale_bar=viewer.select_scale_bar(width_mm) if self._grid.spacing_known else None,
        )

    def _render_plane(
        self, selection: tuple[slice | int, ...], axes: tuple[int, int], window: _Window, scale: float
    ) -> tuple[str, str]:
        """Return the URIs of the scan and the overlay at `selection`, with `axes` as their rows and columns.

        The scan keeps its own pixels, which the browser stretches. The overlay has the display size, so that its
        outline is thin.
        """
        planes = [array[selection] for array in (self._labels, *self._channels)]
        if axes[0] > axes[1]:
            planes = [plane.T for plane in planes]
        labels, *channels = planes
        pixels = channels[0] if len(channels) == 1 else np.stack(channels, axis=-1)
        scan_size = _scale_size((labels.shape[1], labels.shape[0]), scale)
        low, high = window
        scan_image = drawing.render_slice((pixels - low) / (high - low or 1), scan_size)
        overlay_size = self._compute_display_size(labels.shape, axes)
        overlay_scale = min(1, scale * max(max(labels.shape) / max(overlay_size), 1))
        overlay = drawing.render_class_overlay(labels, scan_image, _scale_size(overlay_size, overlay_scale))
        return drawing.encode_image_uri(scan_image), drawing.encode_image_uri(overlay)

    def _compute_display_size(self, shape: tuple[int, ...], axes: tuple[int, int]) -> drawing.Size:
        return drawing.compute_display_size(shape, (self._spacing[axes[0]], self._spacing[axes[1]]))

    def _get_orientation_labels(self, axes: tuple[int, int]) -> str:
        return viewer.get_orientation_labels(*self._world_axes[list(axes)]) if self._has_orientation else ""

    def _compute_windows(self, is_rgb: bool) -> tuple[_Window, _Window]:
        """Return the intensity windows of the cropped slices and of the uncropped sections."""
        sample = np.array([_subsample(channel) for channel in self._channels])
        scan_window = viewer.compute_intensity_window(sample, is_rgb)
        if not self._is_volume:
            return scan_window, scan_window
        crop_sample = _subsample(self._channels[0][self._crop])
        if scan_window[0] > _MAX_CT_AIR_HU:
            return viewer.compute_intensity_window(crop_sample, is_rgb=False), scan_window
        # A CT window from air to bone would leave soft tissue without contrast. Widen a soft-tissue window instead,
        # where the mask holds lung or bone.
        window = _SOFT_TISSUE_WINDOW_HU
        mask_sample = crop_sample[_subsample(self._labels[self._crop]) > 0]
        if mask_sample.size:
            mask_low, mask_high = np.percentile(mask_sample, [5, 95]).tolist()
            window = (min(window[0], mask_low), max(window[1], mask_high))
        return window, window


def _subsample(volume: np.ndarray) -> np.ndarray:
    """Return a view of about `_WINDOW_SAMPLE_COUNT` voxels of `volume` (rows, columns, slices)."""
    stride = math.isqrt(volume.size // _WINDOW_SAMPLE_COUNT) or 1
    return volume[::stride, ::stride]


def _get_slice_range(has_foreground: np.ndarray) -> range:
    """Return the slices of the mask with a margin, or all slices for an empty mask."""
    indices = np.flatnonzero(has_foreground)
    if not indices.size:
        return range(len(has_foreground))
    return range(indices[0] - _MARGIN_SLICE_COUNT, indices[-1] + _MARGIN_SLICE_COUNT + 1)


def _scale_size(size: drawing.Size, scale: float) -> drawing.Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
