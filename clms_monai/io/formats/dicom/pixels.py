"""Decoding DICOM pixel data, and finding its padding."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import as_pixel_options, get_decoder, pixel_array

from clms_monai.errors import InputError

PIXEL_DATA_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")

_DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"  # Deflated Image Frame Compression, which pydicom 3.0 lacks
_RLE_HEADER_BYTES = 64
_JPEG_START_OF_SCAN = b"\xff\xda"
_PADDING_KEYWORDS = (
    ("PixelPaddingValue", "PixelPaddingRangeLimit"),
    ("FloatPixelPaddingValue", "FloatPixelPaddingRangeLimit"),
    ("DoubleFloatPixelPaddingValue", "DoubleFloatPixelPaddingRangeLimit"),
)


def decode_pixels(path: Path, dataset: Dataset, frame_count: int) -> np.ndarray:
    """Return the stored values of the file `path`, of shape (frame_count, rows, columns, samples)."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax == _DEFLATED_FRAMES or (syntax == uid.RLELossless and dataset.BitsAllocated == 1):
        frames = generate_frames(dataset.PixelData, number_of_frames=frame_count)
        pixels = np.stack([_decode_frame(frame, dataset) for frame in frames])
    else:
        if not _has_decoder(dataset):
            raise InputError(f"{path}: its compression ({syntax.name}) is not supported. Export it uncompressed.")
        if syntax in uid.JPEGTransferSyntaxes:
            for frame in generate_frames(dataset.PixelData, number_of_frames=frame_count):
                _validate_jpeg_header(frame, dataset.Rows, dataset.Columns)
        pixels = pixel_array(dataset)
    return pixels.reshape(frame_count, dataset.Rows, dataset.Columns, -1)


def find_padding(stored: np.ndarray, header: Dataset) -> np.ndarray | None:
    """Return a boolean mask of the `stored` values that `header` declares as padding, or None if it declares none."""
    if header.get("PhotometricInterpretation") not in ("MONOCHROME1", "MONOCHROME2"):
        return None
    for keywords in _PADDING_KEYWORDS:
        if header.get(keywords[0]) is None:
            continue
        limits = [header.get(keyword) for keyword in keywords if header.get(keyword) is not None]
        if stored.dtype.kind != "f":
            limits = [_to_stored_value(limit, header) for limit in limits]
        if np.isnan(limits[0]):
            return np.isnan(stored)
        return (stored >= min(limits)) & (stored <= max(limits))
    return None


def _to_stored_value(value: int | bytes, header: Dataset) -> int:
    """Interpret `value` as the pixel data is interpreted. Writers confuse the US and SS value representations."""
    if isinstance(value, bytes):
        value = int.from_bytes(value, "little")
    modulus = 2**header.BitsStored
    value %= modulus
    is_negative = header.PixelRepresentation == 1 and value >= modulus // 2
    return value - modulus if is_negative else value


def _has_decoder(dataset: Dataset) -> bool:
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8:
        return False
    try:
        return get_decoder(syntax).is_available
    except NotImplementedError:
        return False


def _decode_frame(frame: bytes, dataset: Dataset) -> np.ndarray:
    """Decode a deflated frame or a one-bit RLE frame, as (rows, columns) or (rows, columns, samples)."""
    pixel_count = dataset.Rows * dataset.Columns
    if dataset.file_meta.TransferSyntaxUID == _DEFLATED_FRAMES:
        byte_count = (pixel_count * dataset.SamplesPerPixel * dataset.BitsAllocated + 7) // 8
        content = zlib.decompressobj(wbits=-zlib.MAX_WBITS).decompress(frame, byte_count)
    else:
        content = bytes(imagecodecs.packbits_decode(frame[_RLE_HEADER_BYTES:] + b"\x80"))
        if len(content) >= pixel_count:  # some writers store one byte per pixel instead of packed bits
            return np.frombuffer(content, np.uint8, pixel_count).reshape(dataset.Rows, dataset.Columns)
    pixels, _ = get_decoder(uid.ExplicitVRLittleEndian).as_array(
        content, **as_pixel_options(dataset, number_of_frames=1, pixel_keyword="PixelData")
    )
    return pixels


def _validate_jpeg_header(frame: bytes, rows: int, columns: int) -> None:
    """Raise for a malformed JPEG header, on which GDCM would abort the process."""
    offset = 2
    while not frame.startswith(_JPEG_START_OF_SCAN, offset):
        prefix, marker, length, bit_depth, height, width = struct.unpack_from(">BBHBHH", frame, offset)
        is_start_of_frame = 0xC0 <= marker <= 0xC3
        is_valid_frame = 2 <= bit_depth <= 16 and (height, width) == (rows, columns)
        if prefix != 0xFF or marker < 0xC0 or (is_start_of_frame and not is_valid_frame):
            raise ValueError("its JPEG header is malformed")
        offset += 1 if marker == 0xFF else 2 + length
