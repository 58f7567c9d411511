"""Palettes, orientation and alpha channels, shared by the readers of 2D image formats."""

import numpy as np


def has_reordered_palette(palette_indices: np.ndarray, colours: np.ndarray) -> bool:
    """Return whether a black and white mask has indices other than 0 and 1, as image optimisers produce.

    Args:
        palette_indices: the stored values, of shape (..., 1).
        colours: the 8-bit colours of the same pixels, of shape (..., 3).
    """
    is_black_and_white = np.isin(colours, (0, 255)).all() and (colours == colours[..., :1]).all()
    return bool(is_black_and_white and (palette_indices != colours // 255).any())


def is_transposed(orientation: int) -> bool:
    """Return whether the EXIF or TIFF `orientation` exchanges width and height."""
    return orientation in (5, 6, 7, 8)


def apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of the stored `array`, of shape (C, W, H, ...), as `orientation` says to display it."""
    if is_transposed(orientation):
        array = array.swapaxes(1, 2)
    if orientation in (2, 3, 6, 7):
        array = array[:, ::-1]
    if orientation in (3, 4, 7, 8):
        array = array[:, :, ::-1]
    return array


def apply_alpha(samples: np.ndarray) -> np.ndarray:
    """Convert (..., C + 1), whose last channel is alpha, to (..., C) with transparent pixels set to 0."""
    colours = samples[..., :-1]
    alpha = samples[..., -1:]
    if alpha.min() == alpha.max():
        return colours
    if not colours.any():  # a shape drawn in black on a transparent layer exists only in the alpha channel
        return np.broadcast_to(alpha, colours.shape)
    return np.where(alpha > 0, colours, 0)
