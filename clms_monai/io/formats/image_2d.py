"""PNG, JPEG, BMP and GIF, through Pillow. TIFF files are passed on to `tiff`."""

import re
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from clms_monai.errors import InputError
from clms_monai.io.formats.pixels import apply_alpha, apply_orientation, has_reordered_palette, is_transposed
from clms_monai.io.formats.tiff import open_tiff
from clms_monai.io.geometry import Grid, LazyImage
from clms_monai.io.validation import translate_decoder_errors

_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "GIF")
_GREYSCALE_MODES = ("1", "L", "LA", "I;16")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24
_PNG_COLOUR_TYPE_OFFSET = 25
_PNG_COLOUR_BIT = 0b10
_SIGNATURE_BYTES = 2**16
# Valid files that Pillow does not identify, by a pattern of their first bytes.
_UNSUPPORTED_FORMATS = {
    "WebP": rb"RIFF....WEBP",
    "HEIF or AVIF": rb"....ftyp",
    "JPEG 2000": rb"....jP  ",
    "DICOM": rb".{128}DICM",
    "JPEG with more than 8 bits per sample": rb"\xff\xd8.*?\xff[\xc1-\xc3]\0[\x0b\x11][\x09-\x10]",
}
_CLASS_COLOURS = ("E69F00", "56B4E9", "009E73", "F0E442", "0072B2", "D55E00", "CC79A7", "999999")


def open_image_2d(path: Path, *, as_indices: bool = False) -> LazyImage:
    """Read the header. If `as_indices` is true, a palette image loads as its indices instead of its colours."""
    with translate_decoder_errors(path, "a 2D image"):
        with path.open("rb") as file:
            first_bytes = file.read(_SIGNATURE_BYTES)
        if first_bytes.startswith(_TIFF_SIGNATURES):
            return open_tiff(path, as_indices=as_indices)
        with _open_with_pillow(path, first_bytes) as image:
            if image.format in ("GIF", "PNG") and getattr(image, "is_animated", False):
                raise InputError(f"{path}: is an animation, not one image. Save each frame as a separate file.")
            width, height = image.size
            # The base class's method does not decode a PNG, unlike the subclass's.
            if is_transposed(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)):
                width, height = height, width
            is_16_bit_png = image.format == "PNG" and first_bytes[_PNG_BIT_DEPTH_OFFSET] == 16
            if is_16_bit_png:
                is_greyscale = not first_bytes[_PNG_COLOUR_TYPE_OFFSET] & _PNG_COLOUR_BIT
            else:
                is_greyscale = image.mode in _GREYSCALE_MODES

    def load() -> np.ndarray:
        with translate_decoder_errors(path, "a 2D image"):
            with _open_with_pillow(path, first_bytes) as image:
                image.verify()  # a PNG's checksums, which decoding ignores
            with _open_with_pillow(path, first_bytes) as image:
                orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
                pixels = _decode_16_bit_png(path) if is_16_bit_png else _decode_with_pillow(image, as_indices)
        return apply_orientation(np.require(pixels, requirements="W").T, orientation)

    grid = Grid((width, height), np.eye(4), spacing_known=False)
    return LazyImage(str(path), grid, load, channel_count=1 if is_greyscale else 3)


def write_png(path: Path, mask: np.ndarray, class_count: int) -> None:
    """Write the uint8 `mask`, of shape (W, H), with a palette that makes the values 1, 2… visible in any viewer."""
    palette = [0, 0, 0]
    for value in range(1, 256):
        is_only_class = value == class_count == 1
        palette.extend((255, 255, 255) if is_only_class else get_class_colour(value))
    image = Image.fromarray(np.ascontiguousarray(mask.T))
    image.putpalette(palette)
    image.save(path)


def get_class_colour(value: int) -> tuple[int, int, int]:
    """Return the RGB colour of class `value`, from a palette of eight that is safe for colour-blind readers."""
    red, green, blue = bytes.fromhex(_CLASS_COLOURS[(value - 1) % len(_CLASS_COLOURS)])
    return red, green, blue


def _open_with_pillow(path: Path, first_bytes: bytes) -> Image.Image:
    try:
        return Image.open(path, formats=_PILLOW_FORMATS)
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: too large. {error}") from error
    except Image.UnidentifiedImageError as error:
        for format_name, pattern in _UNSUPPORTED_FORMATS.items():
            if re.match(pattern, first_bytes, re.DOTALL):
                raise InputError(
                    f"{path}: its content is {format_name}, which is not supported in a {path.suffix} file. "
                    "Convert it to PNG."
                ) from error
        raise


def _decode_16_bit_png(path: Path) -> np.ndarray:
    """Return (H, W, C). Pillow would reduce colour and alpha images to 8 bits."""
    samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    has_alpha = samples.shape[-1] in (2, 4)
    return apply_alpha(samples) if has_alpha else samples


def _decode_with_pillow(image: Image.Image, as_indices: bool) -> np.ndarray:
    """Return (H, W, C)."""
    if image.mode == "P" and as_indices:
        palette_indices = np.asarray(image)[..., None]
        if not has_reordered_palette(palette_indices, np.asarray(image.convert("RGB"))):
            return palette_indices
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L"))[..., None]
    return apply_alpha(np.asarray(image if image.mode == "LA" else image.convert("RGBA")))
