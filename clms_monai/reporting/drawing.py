"""Rendering of slices and masks. A mask is a transparent overlay, so all panels share one image of the scan."""

import base64
import colorsys
import io

import numpy as np
from PIL import Image, ImageColor

from clms_monai.errors import InputError

CLASS_COLOURS = ("#35e07c", "#ff8a3d", "#a78bff", "#ff9fc6", "#22d3c5", "#c8f04a", "#ff5c5c", "#f5deb3")
# White, yellow and blue are distinguishable with red-green colour blindness.
AGREEMENT_COLOURS = {"Correct": "#ffffff", "Extra": "#ffd400", "Missed": "#19a7ff", "Wrong class": "#ff3df0"}

_FILL_ALPHA = 45
_ERROR_FILL_ALPHA = 130
_BOUNDARY_ALPHA = 255
_RGB_BACKGROUND_ALPHA = 105  # darkens an RGB image, on which the overlay's colours would have too little contrast
_HUE_STEP = 0.381966  # the golden angle, which separates the hues of consecutive classes
_MAX_CATEGORY_COUNT = 127  # each takes two of a palette's 256 entries
_MIN_DISPLAY_PIXELS = 448
_MAX_DISPLAY_PIXELS = 768

Size = tuple[int, int]


def compute_display_size(shape: tuple[int, ...], spacing: tuple[float, float] | None = None) -> Size:
    """Return (width, height) in square pixels for a slice of `shape` (H, W[, 3]) and (row, column) `spacing`."""
    height, width = np.multiply(shape[:2], spacing or 1)
    scale = np.clip(max(shape[:2]), _MIN_DISPLAY_PIXELS, _MAX_DISPLAY_PIXELS) / max(height, width)
    return max(1, round(width * scale)), max(1, round(height * scale))


def render_slice(scan: np.ndarray, size: Size) -> Image.Image:
    """Render `scan`, of shape (H, W) or (H, W, 3) with values in [0, 1], at `size` (width, height)."""
    scan = np.asarray(scan)
    if scan.ndim < 2 or scan.shape[2:] not in ((), (3,)):
        raise InputError(f"Expected a slice of shape (rows, columns) or (rows, columns, 3), got {scan.shape}.")
    pixels = (np.nan_to_num(scan).clip(0, 1) * 255).round().astype(np.uint8)
    if pixels.ndim == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., 0]
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def get_overlay_colour(class_index: int) -> str:
    """Return the hex colour of the foreground class `class_index`, which starts at 1."""
    if class_index <= len(CLASS_COLOURS):
        return CLASS_COLOURS[class_index - 1]
    rgb = colorsys.hls_to_rgb(class_index * _HUE_STEP % 1, 0.5 + 0.12 * (class_index % 3), 0.9)
    return "#" + bytes(round(255 * value) for value in rgb).hex()


def get_agreement_legend(is_multiclass: bool) -> dict[str, str]:
    """Return the hex colour of each category of `render_agreement_overlay`, by name."""
    legend = dict(AGREEMENT_COLOURS)
    if not is_multiclass:
        del legend["Wrong class"]
    return legend


def render_class_overlay(mask: np.ndarray, scan_image: Image.Image, size: Size | None = None) -> Image.Image:
    """Return an overlay for `scan_image` that fills and outlines each class of `mask` (H, W) in its colour.

    The overlay's (width, height) is `size`, by default that of `scan_image`.
    """
    class_indices = np.unique(mask[mask > 0]).astype(int)
    category_by_class = np.zeros(256, np.uint8)
    category_by_class[class_indices] = np.arange(len(class_indices)) % _MAX_CATEGORY_COUNT + 1
    fills = [(get_overlay_colour(index), _FILL_ALPHA) for index in class_indices[:_MAX_CATEGORY_COUNT].tolist()]
    mask = _resize_mask(mask, size or scan_image.size)
    return _render_overlay(category_by_class[mask], _find_boundary(mask), fills, scan_image)


def render_agreement_overlay(prediction: np.ndarray, label: np.ndarray, scan_image: Image.Image) -> Image.Image:
    """Return an overlay for `scan_image` that colours each pixel by how `prediction` differs from `label` (H, W).

    Unlike two outlines, filled categories remain legible on thin structures.
    """
    prediction = _resize_mask(prediction, scan_image.size)
    label = _resize_mask(label, scan_image.size)
    # Background, then the categories in the order of AGREEMENT_COLOURS. The first true condition applies.
    conditions = [(prediction == 0) & (label == 0), prediction == label, label == 0, prediction == 0]
    categories = np.select(conditions, range(len(conditions)), default=len(conditions))
    fills = [
        (colour, _FILL_ALPHA if name == "Correct" else _ERROR_FILL_ALPHA) for name, colour in AGREEMENT_COLOURS.items()
    ]
    return _render_overlay(categories, _find_boundary(prediction) | _find_boundary(label), fills, scan_image)


def encode_image_uri(image: Image.Image) -> str:
    """Return a data URI: PNG for an overlay, which has a palette, and JPEG for a scan."""
    buffer = io.BytesIO()
    if image.mode == "P":
        image.save(buffer, "png")
        return encode_data_uri(buffer.getvalue(), "image/png")
    image.save(buffer, "jpeg", quality=85)
    return encode_data_uri(buffer.getvalue(), "image/jpeg")


def encode_data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _resize_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    image = Image.fromarray(np.asarray(mask).astype(np.uint8))
    return np.asarray(image.resize(size, Image.Resampling.NEAREST))


def _find_boundary(mask: np.ndarray) -> np.ndarray:
    """Return the foreground pixels of `mask` (H, W) that have a 4-connected neighbour of another value."""
    padded = np.pad(mask, 1)
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    return (mask > 0) & np.any([neighbour != mask for neighbour in neighbours], axis=0)


def _render_overlay(
    categories: np.ndarray, is_boundary: np.ndarray, fills: list[tuple[str, int]], scan_image: Image.Image
) -> Image.Image:
    """Return a palette image. Category 0 is background; category k has the (colour, alpha) of `fills[k - 1]`.

    Each category has two palette entries: one for its interior and an opaque one for its boundary.
    """
    background = [0, 0, 0, _RGB_BACKGROUND_ALPHA if scan_image.mode == "RGB" else 0]
    palette = [*background, *background]
    for colour, alpha in fills:
        rgb = ImageColor.getrgb(colour)
        palette += [*rgb, alpha, *rgb, _BOUNDARY_ALPHA]
    overlay = Image.fromarray((2 * categories + is_boundary).astype(np.uint8))
    overlay.putpalette(palette, "RGBA")
    return overlay
