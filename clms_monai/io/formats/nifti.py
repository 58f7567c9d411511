"""NIfTI, through nibabel."""

import gzip
import math
from pathlib import Path
from typing import IO, Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from numpy.lib.recfunctions import structured_to_unstructured

from clms_monai.errors import InputError
from clms_monai.io.geometry import (
    LPS_TO_RAS,
    Grid,
    LazyImage,
    compute_spacing,
    create_multi_volume_error,
    is_invertible,
    is_sheared,
    remove_shear,
)
from clms_monai.io.validation import format_shape, translate_decoder_errors, validate_voxel_count

_MILLIMETRES_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}  # metres and microns
_SPATIAL_UNIT_MASK = 0b111
_SCANNER_FORM_CODE = 1
_FORM_TOLERANCE = 0.02
_MAX_QUATERNION_NORM = 1.001
_GZIP_SIGNATURE = b"\x1f\x8b"
_QUATERNION_FIELDS = ("quatern_b", "quatern_c", "quatern_d")
_QFORM_FIELDS = ("qform_code", *_QUATERNION_FIELDS, "qoffset_x", "qoffset_y", "qoffset_z")
_SFORM_FIELDS = ("sform_code", "srow_x", "srow_y", "srow_z")
_GEOMETRY_FIELDS = (*_QFORM_FIELDS, *_SFORM_FIELDS, "pixdim", "xyzt_units", "dim_info")


def open_nifti(path: Path, *, allow_channels: bool = False) -> LazyImage:
    """Read the header. If `allow_channels` is true, a fourth axis holds channels; otherwise it is refused."""
    with translate_decoder_errors(path, "NIfTI"):
        header, has_pixdim = _read_header(path)
        shape = tuple(int(size) for size in header.get_data_shape())
        dtype = header.get_data_dtype()
        validate_voxel_count(path, shape)
        grid, notices = _read_grid(header, shape[:3], has_pixdim)
    volume_count = math.prod(shape[3:])
    is_colour = dtype.names is not None
    if volume_count > 1 and (is_colour or not allow_channels):
        raise create_multi_volume_error(path, shape)
    if len(shape) < 2 or not (is_colour or dtype.kind in "iuf"):
        raise InputError(f"{path}: is not a real-valued 2D or 3D image (shape {format_shape(shape)}, type {dtype}).")
    channel_count = 3 if is_colour else volume_count

    def load() -> np.ndarray:
        with translate_decoder_errors(path, "NIfTI"), _open_stream(path) as stream:
            array = np.asarray(ArrayProxy(stream, header, mmap=False))
            _verify_checksum(stream)
        if is_colour:
            array = structured_to_unstructured(array)[..., :3]
        return np.moveaxis(array.reshape(*grid.shape, channel_count), -1, 0)

    return LazyImage(str(path), grid, load, channel_count=channel_count, notices=notices)


def write_nifti(path: Path, array: np.ndarray, affine: np.ndarray, template_path: Path | None) -> None:
    """Write `array`, whose leading axes are spatial, so that both nibabel and ITK can open it.

    Args:
        affine: from voxel indices to RAS millimetres.
        template_path: a NIfTI file with that affine. If given, its geometry fields, and no others, are copied.
    """
    image = nib.Nifti1Image(array, None)
    header: Any = image.header
    if template_path is None:
        header.set_xyzt_units("mm")
        header.set_sform(affine, code="scanner")
    else:
        template_header, _ = _read_header(template_path)
        for name in _GEOMETRY_FIELDS:
            header[name] = template_header[name]
    affine_in_header_units = affine.copy()
    affine_in_header_units[:3] /= _get_unit_scale(header)
    if is_sheared(affine):
        # ITK rejects a sheared sform and falls back to the qform, which cannot hold a shear.
        if _read_qform(header) is None:
            header.set_qform(remove_shear(affine_in_header_units), code="scanner")
    elif template_path is None:
        header.set_qform(affine, code="scanner")
    nib.save(image, path)


def _open_stream(path: Path) -> IO[bytes] | gzip.GzipFile:
    """Open `path` by its content: browsers decompress downloads without renaming them."""
    with path.open("rb") as file:
        is_compressed = file.read(2) == _GZIP_SIGNATURE
    return gzip.open(path) if is_compressed else path.open("rb")


def _verify_checksum(stream: IO[bytes] | gzip.GzipFile) -> None:
    """Read to the end of `stream`, where gzip verifies its checksum."""
    try:
        while stream.read(2**20):
            pass
    except gzip.BadGzipFile as error:
        # This message refers to bytes that follow a complete, verified gzip member.
        if not str(error).startswith("Not a gzipped file"):
            raise


def _read_header(path: Path) -> tuple[Any, bool]:
    """Return the header with its recoverable defects corrected, and whether its pixdim states a voxel size."""
    with _open_stream(path) as stream:
        block = stream.read(nib.Nifti2Header.sizeof_hdr)
    header_class = nib.Nifti1Header if nib.Nifti1Header.may_contain_header(block) else nib.Nifti2Header
    if not header_class.may_contain_header(block):
        raise ValueError("no NIfTI header")
    header: Any = header_class(block[: header_class.sizeof_hdr], check=False)
    if header["magic"] == header.pair_magic:
        header["magic"] = header.single_magic
    header["vox_offset"] = max(header["vox_offset"], header.single_vox_offset)
    if not np.isfinite(header["scl_inter"]):
        header["scl_inter"] = 0

    pixdim = header["pixdim"][1:4]  # a view
    is_stated = np.isfinite(pixdim) & (pixdim != 0)
    pixdim[~is_stated] = 1
    is_single_slice = math.prod(header.get_data_shape()[2:3]) == 1
    has_pixdim = is_stated[:2].all() if is_single_slice else is_stated.all()

    quaternion_norm = math.hypot(*(float(header[name]) for name in _QUATERNION_FIELDS))
    if 1 + 1e-7 < quaternion_norm < _MAX_QUATERNION_NORM:
        for name in _QUATERNION_FIELDS:
            header[name] = float(header[name]) / quaternion_norm
    header.check_fix()
    return header, bool(has_pixdim)


def _read_qform(header: Any) -> np.ndarray | None:
    """Return the qform, or None if it is absent or unusable."""
    if not header["qform_code"]:
        return None
    try:
        qform = header.get_qform()
    except ValueError:  # not a unit quaternion
        return None
    return qform if is_invertible(qform) else None


def _read_sform(header: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the sform, or None if it is absent or unusable."""
    if not header["sform_code"]:
        return None
    sform = header.get_sform()
    if math.prod(shape[2:]) == 1 and not sform[:3, 2].any():  # a single slice needs no third axis
        normal = np.cross(sform[:3, 0], sform[:3, 1])
        sform[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    return sform if is_invertible(sform) else None


def _get_unit_scale(header: Any) -> float:
    return _MILLIMETRES_BY_UNIT_CODE.get(int(header["xyzt_units"]) & _SPATIAL_UNIT_MASK, 1.0)


def _read_grid(header: Any, shape: tuple[int, ...], has_pixdim: bool) -> tuple[Grid, tuple[str, ...]]:
    """Return the grid and the notices about it."""
    sform = _read_sform(header, shape)
    qform = _read_qform(header)
    pixdim = header["pixdim"][1:4].astype(float)
    itk_affines = []
    notices = []
    if sform is not None:
        affine = sform
        # ITK takes only the directions from a form, and the voxel size from pixdim.
        sform_with_pixdim = sform * np.append(pixdim / compute_spacing(sform), 1)
        if not np.allclose(compute_spacing(sform), pixdim, rtol=1e-4):
            if qform is None and has_pixdim and np.allclose(compute_spacing(sform), 1, atol=1e-4):
                affine = sform_with_pixdim
                notices.append(f"its sform lacks the voxel size; using {format_shape(pixdim)} mm from pixdim")
            else:
                itk_affines.append(sform_with_pixdim)
        if qform is not None and not np.allclose(qform, sform, atol=_FORM_TOLERANCE):
            if header["sform_code"] != _SCANNER_FORM_CODE or is_sheared(sform):
                itk_affines.append(qform)
            if not is_sheared(sform):  # a qform cannot hold a shear
                notices.append("its qform and sform disagree; using the sform")
    elif qform is not None:
        affine = qform
    elif header["sform_code"] or header["qform_code"]:
        return Grid(shape, np.zeros((4, 4))), ()  # LazyImage refuses it
    else:
        affine = header.get_base_affine()
        itk_affines.append(LPS_TO_RAS @ np.diag([*pixdim, 1]))
        notices.append("has neither qform nor sform, so its orientation is assumed")

    to_millimetres = np.diag([*np.full(3, _get_unit_scale(header)), 1])
    affine = affine * to_millimetres.diagonal()[:, None]
    itk_transforms = tuple(to_millimetres @ itk_affine @ np.linalg.inv(affine) for itk_affine in itk_affines)
    grid = Grid(shape, affine, spacing_known=has_pixdim or sform is not None, itk_transforms=itk_transforms)
    return grid, tuple(notices)
