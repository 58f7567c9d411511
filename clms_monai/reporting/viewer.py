"""One case as a stack of slices in radiological orientation, for the report's slice viewer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.orientations import io_orientation

from clms_monai.reporting import drawing
from clms_monai.transforms.orient import Reorientation

MAX_FRAME_COUNT = 80
MAX_BYTES_PER_CASE = 3_000_000  # with at most four cases, a report stays small enough to send by email
_SCALE_BAR_LENGTHS_MM = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)
_CROP_TO_MASK_RATIO = 1.7
_MIN_CROP_FRACTION = 0.35


@dataclass(frozen=True)
class SliceFrame:
    """One rendered slice.

    Attributes:
        slice_number: starts at 1, in the order of the file.
        scan_uri: the data URI of the scan.
        overlay_uris: the data URIs of the label's overlay and of each prediction's.
    """

    slice_number: int
    scan_uri: str
    overlay_uris: list[str]

    @property
    def byte_count(self) -> int:
        return len(self.scan_uri) + sum(map(len, self.overlay_uris))


@dataclass(frozen=True)
class ScaleBar:
    length_mm: float
    width_fraction: float


@dataclass(frozen=True)
class SliceStack:
    """The rendered slices of a case.

    Attributes:
        frames: a subset of the scan's `slice_count` slices, in the order of the file.
        initial_index: the index in `frames` of the slice with the largest label.
        size: the (width, height) of each frame in pixels.
        orientation_labels: the anatomical directions at the top, right, bottom and left; empty if unknown.
    """

    frames: list[SliceFrame]
    initial_index: int
    slice_count: int
    size: drawing.Size
    orientation_labels: str
    scale_bar: ScaleBar | None


def build_slice_stack(scan: MetaTensor, label: MetaTensor, predictions: Sequence[MetaTensor], plane: str) -> SliceStack:
    """Render the slices around the masks, up to `MAX_FRAME_COUNT` and `MAX_BYTES_PER_CASE`.

    Args:
        scan: of shape (C, X, Y[, Z]).
        label: class indices of shape (1, X, Y[, Z]).
        predictions: each of the label's shape.
        plane: the slice plane of a volume that has no plane of acquisition.
    """
    reorientation = Reorientation.from_image(scan, plane)
    is_volume = scan.ndim == 4
    is_rgb = not is_volume and len(scan) == 3
    channels = reorientation.apply(scan.as_tensor()[: 3 if is_rgb else 1]).numpy()
    pixels = np.moveaxis(channels, 0, 2) if is_rgb else channels[0]
    masks = [reorientation.apply(mask.as_tensor())[0].numpy() for mask in (label, *predictions)]
    foreground = np.any(masks, axis=0)
    if is_volume:
        crop = compute_crop(foreground.any(axis=2))
        pixels = pixels[crop]
        masks = [mask[crop] for mask in masks]
    low, high = compute_intensity_window(pixels, is_rgb)
    pixels = (pixels - low) / (high - low or 1)

    affine = scan.affine.numpy()
    is_spacing_known = scan.meta.get("spacing_known", True)
    row_spacing, column_spacing = (float(np.linalg.norm(affine[:3, axis])) for axis in reorientation.order[:2])
    size = drawing.compute_display_size(masks[0].shape, (row_spacing, column_spacing) if is_spacing_known else None)
    slice_count = foreground.shape[2]
    slice_numbers = _get_slice_numbers(scan, reorientation)

    areas = np.count_nonzero(masks[0] if masks[0].any() else foreground, axis=(0, 1))
    largest_index = int(areas.argmax()) if areas.any() else slice_count // 2
    frames: dict[int, SliceFrame] = {}
    byte_count = 0
    for index in sort_slices_by_priority(largest_index, foreground.any(axis=(0, 1)))[:MAX_FRAME_COUNT]:
        frame = _render_frame(slice_numbers[index], pixels[..., index], [mask[..., index] for mask in masks], size)
        frames[index] = frame
        byte_count += frame.byte_count
        if byte_count > MAX_BYTES_PER_CASE:
            break
    indices = sorted(frames, key=lambda index: slice_numbers[index])
    world_axes = io_orientation(affine)[reorientation.order[:2], 0].astype(int)
    return SliceStack(
        frames=[frames[index] for index in indices],
        initial_index=indices.index(largest_index),
        slice_count=slice_count,
        size=size,
        orientation_labels=get_orientation_labels(*world_axes) if is_spacing_known and is_volume else "",
        scale_bar=select_scale_bar(masks[0].shape[1] * column_spacing) if is_spacing_known else None,
    )


def _render_frame(slice_number: int, pixels: np.ndarray, masks: list[np.ndarray], size: drawing.Size) -> SliceFrame:
    """Render `pixels` (H, W[, 3]) with `masks` (H, W), of which the first is the label."""
    label, *predictions = masks
    scan_image = drawing.render_slice(pixels, size)
    overlays = [drawing.render_class_overlay(label, scan_image)]
    overlays += [drawing.render_agreement_overlay(prediction, label, scan_image) for prediction in predictions]
    overlay_uris = [drawing.encode_image_uri(overlay) for overlay in overlays]
    return SliceFrame(slice_number, drawing.encode_image_uri(scan_image), overlay_uris)


def _get_slice_numbers(scan: MetaTensor, reorientation: Reorientation) -> list[int]:
    """Return the 1-based position in the file of each slice of the reoriented scan."""
    shape = [size if axis in reorientation.order[2:] else 1 for axis, size in enumerate(scan.shape[1:])]
    slice_numbers = torch.arange(1, max(shape) + 1).reshape(1, *shape)
    return reorientation.apply(slice_numbers)[0, 0, 0].tolist()


def compute_crop(foreground: np.ndarray) -> tuple[slice, ...]:
    """Return a box around `foreground` (H, W), with a margin and with the aspect ratio of the slice."""
    if not foreground.any():
        return slice(None), slice(None)
    shape = np.array(foreground.shape)
    indices = np.argwhere(foreground)
    lower = indices.min(axis=0)
    upper = indices.max(axis=0) + 1
    fraction = np.clip(_CROP_TO_MASK_RATIO * ((upper - lower) / shape).max(), _MIN_CROP_FRACTION, 1)
    size = np.ceil(shape * fraction).astype(int)
    start = np.clip((lower + upper - size) // 2, 0, shape - size)
    return tuple(map(slice, start, start + size, strict=True))


def compute_intensity_window(pixels: np.ndarray, is_rgb: bool) -> tuple[float, float]:
    """Return the intensities to show as black and as white in all slices. An 8-bit RGB image keeps its full range."""
    if is_rgb and 1 < pixels.max() <= 255:
        low, high = 0, 255
    else:
        low, high = np.percentile(pixels, [0.5, 99.5])
    if high <= low:
        low, high = pixels.min(), pixels.max()
    return float(low), float(high)


def sort_slices_by_priority(initial_index: int, has_foreground: np.ndarray) -> list[int]:
    """Return `initial_index`, then the slices with foreground by decreasing stride, then the others by distance."""

    def get_sort_key(index: int) -> tuple[bool, int, int]:
        offset = abs(index - initial_index)
        stride = offset & -offset  # the largest power of two that divides `offset`
        return index != initial_index, -stride if has_foreground[index] else 0, offset

    return sorted(range(len(has_foreground)), key=get_sort_key)


def get_orientation_labels(vertical: int, horizontal: int) -> str:
    """Return the directions at the top, right, bottom and left of a plane, given its two RAS axes (0 to 2)."""
    # After reorientation, every axis runs towards left, posterior or inferior.
    return "RAS"[vertical] + "LPI"[horizontal] + "LPI"[vertical] + "RAS"[horizontal]


def select_scale_bar(width_mm: float) -> ScaleBar | None:
    """Return the longest scale bar that covers at most a quarter of `width_mm`."""
    lengths_mm = [length_mm for length_mm in _SCALE_BAR_LENGTHS_MM if length_mm <= width_mm / 4]
    if not lengths_mm:
        return None
    return ScaleBar(lengths_mm[-1], lengths_mm[-1] / width_mm)
