"""TIFF, including ImageJ hyperstacks and OME-TIFF, through tifffile."""

import math
import struct
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile

from clms_monai.errors import InputError
from clms_monai.io.formats.pixels import apply_alpha, apply_orientation, has_reordered_palette, is_transposed
from clms_monai.io.geometry import LPS_TO_RAS, Grid, LazyImage, create_multi_volume_error, get_millimetres_per_unit
from clms_monai.io.validation import translate_decoder_errors, validate_voxel_count

_SUPPORTED_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
_ALPHA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_UNCALIBRATED_UNITS = ("", "pixel", "pixels", "inch")  # ImageJ reports a print resolution in inches


def open_tiff(path: Path, *, as_indices: bool = False) -> LazyImage:
    """Read the header. Pages are slices, unless the metadata declares channels.

    If `as_indices` is true, a palette image loads as its indices instead of its colours.
    """
    with translate_decoder_errors(path, "TIFF"), TiffFile(path) as tiff:
        _validate_completeness(tiff)
        all_series = _select_series(path, tiff)
        page = all_series[0].keyframe
        _validate_encoding(path, page)
        # Each series that was appended separately is one slice.
        axes = "I" + all_series[0].axes
        stored_shape = (len(all_series), *all_series[0].shape)
        validate_voxel_count(path, stored_shape)
        sizes = _get_axis_sizes(path, axes, stored_shape)
        orientation = page.tags.valueof("Orientation", 1)
        grid = _create_grid(sizes, _read_spacing(path, tiff, page), orientation)
        has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] in _ALPHA_SAMPLES
        colormap = _read_colormap(tiff, page)
        is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and not tiff.is_imagej
        max_value = 2**page.bitspersample - 1
    samples_per_pixel = 3 if colormap is not None else sizes["S"] - int(has_alpha)

    def load() -> np.ndarray:
        with translate_decoder_errors(path, "TIFF"), TiffFile(path) as tiff:
            stored = np.stack([series.asarray() for series in _select_series(path, tiff)])
            samples = _reorder_axes(stored.reshape(stored_shape), axes, sizes)
            if colormap is not None:
                palette_indices = samples[..., :1].astype(np.uint16)
                colours = colormap[palette_indices[..., 0]]
                use_indices = as_indices and not has_reordered_palette(palette_indices, colours)
                samples = palette_indices if use_indices else colours
            elif samples.dtype == bool:
                samples = (samples != is_inverted).astype(np.uint8) * 255
            elif is_inverted and samples.dtype.kind == "u":
                samples[..., 0] = max_value - samples[..., 0]
            if has_alpha and colormap is None:
                samples = apply_alpha(samples)
        # From (Z, Y, X, C, S) to (C * S, X, Y, Z).
        array = samples.reshape(*samples.shape[:3], -1).T
        return apply_orientation(array, orientation).reshape(-1, *grid.shape)

    return LazyImage(str(path), grid, load, channel_count=sizes["C"] * samples_per_pixel)


def _validate_completeness(tiff: Any) -> None:
    """Raise for a truncated file, of which tifffile would return the remaining pages."""
    for page in tiff.pages:
        for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=True):
            if offset + byte_count > tiff.filehandle.size:
                raise ValueError(f"page {page.index + 1} is truncated")
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    (next_page_offset,) = struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))
    if next_page_offset:
        raise ValueError(f"page {len(tiff.pages) + 1} is missing")
    if tiff.is_imagej:
        plane_count = sum(series.size // series.keyframe.size for series in tiff.series)
        if plane_count < tiff.imagej_metadata.get("images", 1):
            raise ValueError(f"it has {plane_count} of {tiff.imagej_metadata['images']} planes")
    if tiff.is_ome and any(page is None for series in tiff.series for page in series):
        raise ValueError("planes that its OME metadata lists are missing")


def _select_series(path: Path, tiff: Any) -> list[Any]:
    """Return the series of `tiff` without thumbnails: either one series, or single planes of one size."""
    all_series = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series[:1]
    if len({(series.shape, series.dtype) for series in all_series}) > 1:
        raise InputError(f"{path}: its pages differ in size or type, so they are not one volume.")
    if tiff.is_ome and len(all_series) > 1:
        raise InputError(f"{path}: holds {len(all_series)} separate images. Save each as a separate file.")
    return all_series


def _validate_encoding(path: Path, page: Any) -> None:
    if page.compression not in TIFF.DECOMPRESSORS:
        compression = getattr(page.compression, "name", page.compression)
        raise InputError(f"{path}: its compression ({compression}) is not supported. Save it uncompressed.")
    is_decoded_as_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG_COMPRESSIONS
    if page.photometric not in _SUPPORTED_PHOTOMETRICS and not is_decoded_as_rgb:
        colour_space = getattr(page.photometric, "name", page.photometric)
        raise InputError(f"{path}: its colour space ({colour_space}) is not supported. Save it as RGB or greyscale.")
    if page.dtype is None or page.dtype.kind not in "biuf":
        raise InputError(f"{path}: its sample type ({page.dtype}, {page.bitspersample} bits) is not supported.")


def _get_axis_sizes(path: Path, axes: str, shape: tuple[int, ...]) -> dict[str, int]:
    """Return the sizes of Z, Y, X, C (channels) and S (samples). An axis that tifffile cannot name counts as Z."""
    sizes = dict.fromkeys("ZYXCS", 1)
    for axis, size in zip(axes, shape, strict=True):
        if size == 1:
            continue
        if axis == "T":
            raise InputError(
                f"{path}: is a time series of {size} frames, not one volume. If the frames are slices, correct the "
                "metadata (in ImageJ: Image > Properties)."
            )
        role = axis if axis in sizes else "Z"
        if sizes[role] > 1:
            raise create_multi_volume_error(path, tuple(size for size in reversed(shape) if size > 1))
        sizes[role] = size
    return sizes


def _reorder_axes(array: np.ndarray, axes: str, sizes: dict[str, int]) -> np.ndarray:
    """Return `array`, whose axes are named by `axes`, with shape (Z, Y, X, C, S)."""
    order = np.argsort(["YXCS".find(axis) for axis in axes], kind="stable")  # every other axis comes first
    return array.transpose(order.tolist()).reshape(*sizes.values())


def _read_colormap(tiff: Any, page: Any) -> np.ndarray | None:
    """Return the 8-bit palette, of shape (N, 3), or None if the stored values are intensities."""
    if page.photometric != PHOTOMETRIC.PALETTE or tiff.is_imagej:  # ImageJ stores its display table as a palette
        return None
    colormap = page.colormap.T
    if colormap.max() > 255:
        colormap = colormap >> 8
    return colormap.astype(np.uint8)


def _read_spacing(path: Path, tiff: Any, page: Any) -> list[float]:
    """Return the millimetres along X, Y and Z, with NaN where they are not stated.

    The resolution tags alone are not a calibration: most programs store a print resolution such as 72 dpi there.
    """
    if tiff.is_ome:
        pixels = ElementTree.fromstring(tiff.ome_metadata).findall(".//{*}Pixels")[0]
        lengths = [float(pixels.get(f"PhysicalSize{axis}", math.nan)) for axis in "XYZ"]
        units = [pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in "XYZ"]
    elif tiff.is_imagej:
        metadata = tiff.imagej_metadata
        lengths = [1 / resolution if resolution else math.nan for resolution in page.resolution]
        lengths.append(abs(metadata.get("spacing", 1)))  # ImageJ omits a spacing of 1
        x_unit = metadata.get("unit", "")
        units = [str(metadata.get(key, x_unit)).replace("\\u00B5", "µ") for key in ("unit", "yunit", "zunit")]
    else:
        return [math.nan] * 3
    spacing = []
    for length, unit in zip(lengths, units, strict=True):
        spacing.append(math.nan if unit in _UNCALIBRATED_UNITS else length * get_millimetres_per_unit(path, unit))
    return spacing


def _create_grid(sizes: dict[str, int], spacing: list[float], orientation: int) -> Grid:
    axes = "YX" if is_transposed(orientation) else "XY"
    if sizes["Z"] > 1:
        axes += "Z"
    shape = tuple(sizes[axis] for axis in axes)
    steps = [spacing["XYZ".index(axis)] for axis in axes]
    if not all(step > 0 for step in steps):
        return Grid(shape, np.eye(4), spacing_known=False)
    affine = np.eye(4)
    affine[: len(steps), : len(steps)] = np.diag(steps)
    return Grid(shape, LPS_TO_RAS @ affine, position_known=False)
