"""Masks stored in 2D image formats: colours, and binary masks with compression noise or blurred edges."""

from typing import cast

import numpy as np
from PIL import ImageColor
from scipy import ndimage

from clms_monai.errors import InputError
from clms_monai.io.label_layers import find_nonzero_values
from clms_monai.io.label_maps import LabelMap
from clms_monai.io.validation import format_truncated_list

_GREY_TO_RGB = 0x010101  # multiplies a grey level into its packed 0xRRGGBB colour
_THRESHOLD = 128
_MAX_BLACK_LEVEL = 48
_MIN_WHITE_LEVEL = 208
_MAX_GREY_CHROMA = 64
_MAX_DISCRETE_LEVEL_COUNT = 16  # more grey levels than this come from interpolation or compression
_MIN_REGION_WIDTH = 5  # pixels; a blurred edge is narrower
_JPEG_BLOCK_WIDTH = 8


def parse_colour(key: int | str) -> int | None:
    """Return a key of `label_map` as 0xRRGGBB, or None if it is not a colour."""
    if isinstance(key, int) or not (key in ImageColor.colormap or key.startswith("#")):
        return None
    css_name = "lime" if key == "green" else key  # CSS defines green as #008000; masks use #00ff00
    try:
        return int.from_bytes(bytes(ImageColor.getrgb(css_name)[:3]), "big")
    except ValueError:
        raise InputError(f"label_map: {key} is not a colour. Write it as #rrggbb.") from None


def get_grey_level_map(label_map: LabelMap) -> LabelMap:
    """Return the entries of `label_map` whose keys are grey colours, keyed by grey level."""
    colours = _get_colour_map(label_map)
    return {colour // _GREY_TO_RGB: target for colour, target in colours.items() if colour % _GREY_TO_RGB == 0}


def threshold_binary_mask(array: np.ndarray) -> np.ndarray | None:
    """Threshold a black and white image (channels, *spatial) to 0 and 255, (1, *spatial).

    Returns None if the image has a grey or coloured region, which may be a class of its own.
    """
    grey = array.max(axis=0)
    is_coloured = grey - array.min(axis=0) > _MAX_GREY_CHROMA
    is_grey = (grey > _MAX_BLACK_LEVEL) & (grey < _MIN_WHITE_LEVEL)
    if ndimage.minimum_filter(is_grey | is_coloured, size=_MIN_REGION_WIDTH).any():
        return None
    if 0 < grey.max() < _THRESHOLD:
        return None
    return np.where(grey >= _THRESHOLD, 255, 0).astype(np.uint8)[None]


def has_edge_artifacts(array: np.ndarray) -> bool:
    """Return whether the grey levels of a uint8 image (channels, *spatial) come from resizing or JPEG compression."""
    grey = array.max(axis=0)
    levels = np.flatnonzero(np.bincount(grey.ravel()))
    if len(levels) > _MAX_DISCRETE_LEVEL_COUNT:
        return True
    # High-quality JPEG leaves a few levels next to both black and white.
    dark_levels = levels[levels <= _MAX_BLACK_LEVEL]
    bright_levels = levels[levels >= _MIN_WHITE_LEVEL]
    if min(len(dark_levels), len(bright_levels)) < 2 or len(dark_levels) + len(bright_levels) < len(levels):
        return False
    # That noise is never uniform over more than one block, whereas a class such as 1 or 2 is.
    return not any(ndimage.minimum_filter(grey == level, size=_JPEG_BLOCK_WIDTH + 1).any() for level in dark_levels[1:])


def decode_colours(
    array: np.ndarray, label_map: LabelMap, file_name: str, map_parameter: str
) -> tuple[np.ndarray, LabelMap]:
    """Convert an RGB mask (3, *spatial) to integer values (1, *spatial), and return them with their label map."""
    if (array == array[:1]).all():
        return array[:1], label_map
    if array.max() > 255:
        raise InputError(f"{file_name}: is a colour mask with more than 8 bits per channel. Save it as 8-bit PNG.")
    red, green, blue = array.astype(np.int32)
    packed = (red << 16 | green << 8 | blue)[None]
    colours = find_nonzero_values(packed)
    colour_map = {key * _GREY_TO_RGB: target for key, target in label_map.items() if isinstance(key, int)}
    colour_map |= _get_colour_map(label_map)
    unknown = [colour for colour in colours if colour not in colour_map]
    if not unknown:
        return packed, cast(LabelMap, colour_map)
    if len(colours) == 1:  # one colour on black is equivalent to white on black
        return np.where(packed != 0, 255, 0).astype(np.uint8), label_map
    descriptions = [f"#{colour:06x} {tuple(colour.to_bytes(3, 'big'))}" for colour in unknown]
    raise InputError(
        f"{file_name}: has the colours {format_truncated_list(descriptions)}. "
        f"Assign each to a class with {map_parameter}, as in '#{unknown[0]:06x}:1,...'."
    )


def _get_colour_map(label_map: LabelMap) -> dict[int, int]:
    return {colour: target for key, target in label_map.items() if (colour := parse_colour(key)) is not None}
