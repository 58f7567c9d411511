"""NRRD and MetaImage, through SimpleITK. The header fields that ITK ignores are applied here."""

import math
import os
import re
import zlib
from pathlib import Path

import numpy as np
import SimpleITK as sitk  # noqa: N813

from clms_monai.errors import InputError
from clms_monai.io.formats import suffixes
from clms_monai.io.geometry import LPS_TO_RAS, Grid, LazyImage, create_multi_volume_error, get_millimetres_per_unit
from clms_monai.io.validation import translate_decoder_errors, validate_voxel_count
from clms_monai.io.writing import decode_file_name

_MAX_HEADER_BYTES = 2**24
_UNSTATED_UNITS = ("", "?", "unknown")
_PIXEL_UNITS = ("pixel", "pixels", "px", "voxel", "voxels")


def _to_itk_path(path: Path) -> str:
    """Return `path` as SimpleITK requires it, under any locale. A string with surrogates would abort the process."""
    text = decode_file_name(str(path))
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{text!r}: the path is not UTF-8, which NRRD and MetaImage require. Rename it.") from None
    return text


def create_reader(path: Path) -> sitk.ImageFileReader:
    """Return a reader for the NRRD or MetaImage file `path`. Nothing is read yet."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if suffixes.get_suffix(path) in suffixes.METAIMAGE else "NrrdImageIO")
    reader.SetFileName(_to_itk_path(path))
    return reader


def write_itk_image(path: Path, image: sitk.Image) -> None:
    """Write `image` with fast compression, in the format of the suffix of `path`."""
    sitk.WriteImage(image, _to_itk_path(path), useCompression=True, compressionLevel=1)


def open_itk(path: Path, *, allow_channels: bool = False) -> LazyImage:
    """Read the header. If `allow_channels` is true, a fourth axis holds channels; otherwise it is refused."""
    is_nrrd = suffixes.get_suffix(path) not in suffixes.METAIMAGE
    format_name = "NRRD" if is_nrrd else "MetaImage"
    reader = create_reader(path)
    with translate_decoder_errors(path, format_name):
        fields, header_size = _read_fields(path, is_nrrd)
        if fields.get("encoding", "").lower() in ("bz2", "bzip2"):
            raise InputError(f"{path}: its compression (bzip2) is not supported. Save it with gzip or uncompressed.")
        reader.ReadImageInformation()
        slope = float(fields.get("elementtointensityfunctionslope", 1))
        intercept = float(fields.get("elementtointensityfunctionoffset", 0))

    size = reader.GetSize()
    component_count = reader.GetNumberOfComponents()
    full_shape = size if component_count == 1 else (*size, component_count)
    validate_voxel_count(path, full_shape)
    if len(size) < 2:
        raise InputError(f"{path}: is not a 2D or 3D image.")
    if len(size) == 3 and size[2] > 1 and fields.get("kinds", "").endswith("time"):
        raise InputError(f"{path}: its third axis is time, so it is not a volume. Save each frame as a separate file.")
    channel_count = component_count * math.prod(size[3:])
    is_2d_colour = len(size) == 2 and channel_count == 3
    if channel_count > 1 and not (allow_channels or is_2d_colour):
        raise create_multi_volume_error(path, full_shape)

    def load() -> np.ndarray:
        with translate_decoder_errors(path, format_name):
            array = sitk.GetArrayFromImage(reader.Execute()).T
            if not is_nrrd:
                _verify_compressed_data(path, fields, header_size, array.nbytes)
            if component_count == 1:
                array = np.moveaxis(array.reshape(*size[:3], channel_count), -1, 0)
            return array.reshape(channel_count, *size[:3])

    def load_intensities() -> np.ndarray:
        array = load()
        return array if (slope, intercept) == (1, 0) else array * slope + intercept

    grid = _read_grid(path, reader, fields)
    return LazyImage(str(path), grid, load, channel_count=channel_count, load_intensities=load_intensities)


def _read_fields(path: Path, is_nrrd: bool) -> tuple[dict[str, str], int]:
    """Return the header's fields, by lower-case name without spaces, and the header's size in bytes."""
    separator = ": " if is_nrrd else "="
    fields: dict[str, str] = {}
    with path.open("rb") as file:
        while file.tell() < _MAX_HEADER_BYTES and "elementdatafile" not in fields:
            line = file.readline(_MAX_HEADER_BYTES)
            if not line or (is_nrrd and not line.strip()):
                break
            name, _, value = os.fsdecode(line).partition(separator)
            fields[name.replace(" ", "").lower()] = value.strip()
        return fields, file.tell()


def _read_grid(path: Path, reader: sitk.ImageFileReader, fields: dict[str, str]) -> Grid:
    shape = reader.GetSize()[:3]
    rank = len(shape)
    axes = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1)) * reader.GetSpacing()
    affine = np.eye(4)
    affine[:rank, :rank] = axes[:rank, :rank]
    affine[:rank, 3] = reader.GetOrigin()[:rank]
    affine = LPS_TO_RAS @ affine

    units = _list_units(fields, rank)
    if not _has_spacing(fields, shape) or any(unit.lower() in _PIXEL_UNITS for unit in units):
        return Grid(shape, affine, spacing_known=False)
    to_millimetres = np.eye(4)
    for axis, unit in enumerate(units):
        if unit.lower() not in _UNSTATED_UNITS:
            to_millimetres[axis, axis] = get_millimetres_per_unit(path, unit)
    if np.array_equal(to_millimetres, np.eye(4)):
        return Grid(shape, affine)
    return Grid(shape, to_millimetres @ affine, itk_transforms=(np.linalg.inv(to_millimetres),))


def _list_units(fields: dict[str, str], rank: int) -> list[str]:
    """Return the length unit of each world axis, or an empty list if the header states none."""
    if "distanceunits" in fields:
        return [fields["distanceunits"]] * rank
    if "spaceunits" in fields:
        return re.findall(r'"([^"]*)"', fields["spaceunits"])[:rank]
    # Per-axis units go with per-axis spacings, which are NaN for an axis that is not spatial.
    axis_units = re.findall(r'"([^"]*)"', fields.get("units", ""))
    spacings = fields.get("spacings", "").lower().split()
    return [unit for unit, spacing in zip(axis_units, spacings, strict=False) if spacing != "nan"][:rank]


def _has_spacing(fields: dict[str, str], shape: tuple[int, ...]) -> bool:
    """Return whether the header states the voxel size. ITK substitutes 1 where it does not."""
    if fields.keys() & {"spacedirections", "elementspacing", "elementsize"}:
        return True
    spacings = [spacing for spacing in fields.get("spacings", "").lower().split() if spacing != "nan"]
    return len(spacings) >= max(2, sum(size > 1 for size in shape))


def _verify_compressed_data(path: Path, fields: dict[str, str], header_size: int, expected_size: int) -> None:
    """Verify the checksum of a compressed MetaImage. ITK returns corrupt voxels without an error."""
    if not fields.get("compresseddata", "").startswith(("T", "t", "1")):
        return
    data_path = path.parent / fields["elementdatafile"]
    if fields["elementdatafile"].upper() == "LOCAL":
        compressed = path.read_bytes()[header_size:]
    elif data_path.is_file():
        compressed = data_path.read_bytes()
    else:
        return  # a list or pattern of slice files
    decompressor = zlib.decompressobj(wbits=47)  # zlib or gzip
    voxels = decompressor.decompress(compressed, expected_size + 1)
    if len(voxels) != expected_size or not decompressor.eof:
        raise ValueError("its compressed voxels do not match its header")
