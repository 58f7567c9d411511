"""DICOM images, classic and enhanced, through pydicom."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydicom.pixels import apply_color_lut, apply_modality_lut

from clms_monai.errors import InputError
from clms_monai.io.formats.dicom.files import (
    Frame,
    get_object_type,
    read_frames,
    read_header,
    read_pixels,
    translate_dicom_errors,
)
from clms_monai.io.formats.dicom.geometry import create_2d_grid, format_frames, stack_frames
from clms_monai.io.formats.dicom.pixels import find_padding
from clms_monai.io.formats.dicom.series import SeriesIndex, index_directory, select_single_series
from clms_monai.io.geometry import Grid, LazyImage
from clms_monai.redaction import redact_text

# A minimum intensity at most this fraction of the range above zero is the noise floor of a zero background.
_MAX_NOISE_FLOOR_FRACTION = 0.05
_ERRORS_BY_OBJECT_TYPE = {
    "SEG": "is a DICOM SEG: a label, not a scan",
    "RTSTRUCT": (
        "is an RTSTRUCT, which holds contours and no voxels. Convert it to a mask first, for example with "
        "`plastimatch convert --input FILE --referenced-ct SERIES --output-labelmap label.nii.gz`, or with SlicerRT"
    ),
    "other": "is a DICOM file without an image",
    "damaged": "cannot be read as DICOM; the file is damaged or incomplete (it has no pixel data)",
}


@dataclass(frozen=True)
class DicomScan:
    """The frames of one series, in the order of the volume's slices."""

    name: str
    frames: list[Frame]
    grid: Grid
    notices: tuple[str, ...] = ()


def read_scan(path: Path, series: str | None, files: Sequence[Path]) -> DicomScan:
    """Read the headers of a file, or of one series of a directory. If `files` is given, `path` is not searched."""
    index = SeriesIndex()
    if not files and path.is_dir():
        index = index_directory(path)
        files = select_single_series(path, index.series, series).files
    unique_frames: dict[tuple[object, ...], Frame] = {}
    for file in files or [path]:
        with translate_dicom_errors(file):
            header = index.headers.get(file) or read_header(file)
            object_type = get_object_type(header)
            if object_type != "image":
                raise InputError(f"{file}: {_ERRORS_BY_OBJECT_TYPE[object_type]}.")
            if "MOSAIC" in (header.get("ImageType") or ""):
                raise InputError(f"{file}: is a Siemens mosaic. Convert it with dcm2niix first.")
            for frame in read_frames(file, file, header):
                # A file that was exported twice counts once.
                key = (header.get("SOPInstanceUID") or file, frame.index, str(frame.position))
                unique_frames.setdefault(key, frame)
    name = redact_text(str(path))
    frames = list(unique_frames.values())
    with translate_dicom_errors(name):
        frames_without_position = [frame for frame in frames if not frame.has_position]
        if not frames_without_position:
            return DicomScan(name, *stack_frames(name, frames))
        if len(frames) > 1:
            raise InputError(
                f"{name}: has {len(frames_without_position)} frames without positions "
                f"({format_frames(frames_without_position)}): a time series or separate 2D images, not a volume."
            )
        return DicomScan(name, frames, create_2d_grid(frames[0]))


def open_dicom(path: Path, series: str | None, files: Sequence[Path]) -> LazyImage:
    """Read the headers. A volume has the axes (column, row, slice), with slices ascending along their normal."""
    scan = read_scan(path, series, files)
    return LazyImage(
        scan.name,
        scan.grid,
        load=partial(_load_volume, scan, fill_padding=False),
        load_intensities=partial(_load_volume, scan, fill_padding=True),
        channel_count=_get_channel_count(scan),
        notices=scan.notices,
        slice_axis=2 if len(scan.grid.shape) == 3 else None,
    )


def _get_channel_count(scan: DicomScan) -> int:
    header = scan.frames[0].header
    is_colour = header.get("SamplesPerPixel") == 3 or header.get("PhotometricInterpretation") == "PALETTE COLOR"
    return 3 if is_colour else 1


def _load_volume(scan: DicomScan, *, fill_padding: bool) -> np.ndarray:
    """Return the rescaled values, of shape (C, *scan.grid.shape)."""
    volume, is_padding = _decode_frames(scan)
    if not fill_padding or is_padding is None or not _is_outside_valid_range(volume, is_padding):
        is_padding = None
    if scan.frames[0].header.get("PhotometricInterpretation") == "MONOCHROME1":  # the lowest value is white
        volume = volume.astype(np.float32, copy=False)
        minimum, maximum = _compute_valid_range(volume, is_padding)
        np.subtract(minimum + maximum, volume, out=volume)
    if is_padding is not None:
        minimum, maximum = _compute_valid_range(volume, is_padding)
        has_zero_background = 0 <= minimum <= _MAX_NOISE_FLOOR_FRACTION * (maximum - minimum)
        volume[is_padding] = 0 if has_zero_background else minimum
    return volume.transpose(0, 3, 1, 2).reshape(-1, *scan.grid.shape)


def _decode_frames(scan: DicomScan) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the rescaled values and, if padding is declared, its mask. Both are (C, rows, slices, columns).

    In this layout the slices of a row are adjacent, which keeps the later copy to (X, Y, Z) in the CPU cache.
    """
    column_count, row_count, slice_count = scan.grid.shape_3d
    shape = (_get_channel_count(scan), row_count, slice_count, column_count)
    slice_indices_by_file = defaultdict(list)
    for slice_index, frame in enumerate(scan.frames):
        slice_indices_by_file[frame.path].append(slice_index)

    volume = np.empty(0)
    is_padding = None
    for file, slice_indices in slice_indices_by_file.items():
        with translate_dicom_errors(file):
            pixels = read_pixels(file, scan.frames[slice_indices[0]].header)
            for slice_index in slice_indices:
                frame = scan.frames[slice_index]
                values = _apply_modality_transform(pixels[frame.index], frame)
                dtype = values.dtype if values.itemsize < 4 else np.float32
                if not volume.size:
                    volume = np.empty(shape, dtype)
                elif dtype != volume.dtype:
                    volume = volume.astype(np.float32, copy=False)
                volume[:, :, slice_index] = values.transpose(2, 0, 1)
                frame_padding = find_padding(pixels[frame.index], frame.header)
                if frame_padding is not None:
                    if is_padding is None:
                        is_padding = np.zeros(shape, bool)
                    is_padding[:, :, slice_index] = frame_padding.transpose(2, 0, 1)
    return volume, is_padding


def _apply_modality_transform(stored: np.ndarray, frame: Frame) -> np.ndarray:
    """Apply the palette, modality LUT or rescale of `frame` to `stored`, of shape (rows, columns, samples)."""
    if frame.header.get("PhotometricInterpretation") == "PALETTE COLOR":
        return apply_color_lut(stored[..., 0], frame.header)[..., :3]
    transform = frame.get_functional_group("PixelValueTransformationSequence")
    if transform.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, transform)
    slope = float(transform.get("RescaleSlope") or 1)
    intercept = float(transform.get("RescaleIntercept") or 0)
    return stored if (slope, intercept) == (1, 0) else stored * slope + intercept


def _compute_valid_range(volume: np.ndarray, is_padding: np.ndarray | None) -> tuple[float, float]:
    valid_values = volume if is_padding is None else volume[~is_padding]
    return float(np.nanmin(valid_values)), float(np.nanmax(valid_values))


def _is_outside_valid_range(volume: np.ndarray, is_padding: np.ndarray) -> bool:
    """Return whether the declared padding is distinct from tissue. A CT that declares 0 HU, which is water, is not."""
    if is_padding.all() or not is_padding.any():
        return False
    minimum, maximum = _compute_valid_range(volume, is_padding)
    padding_values = volume[is_padding]
    return not ((padding_values > minimum) & (padding_values < maximum)).all()
