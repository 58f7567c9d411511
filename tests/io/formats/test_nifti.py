"""NIfTI headers: forms, units, scaling and recoverable defects."""

import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813

from clms_monai.errors import InputError
from clms_monai.io import read_image, read_label
from tests.io.factories import (
    AXIS_ALIGNED_AFFINE,
    OBLIQUE_AFFINE,
    assert_same_in_world,
    create_box_mask,
    create_noise,
    write_case_mask,
    write_nifti_file,
)

AFFINE = nib.affines.from_matvec(np.diag([0.5, -0.5, -3.0]), [1, 2, 3])
SHIFTED_SFORM = {"sform_code": 2, "srow_x": [0.5, 0, 0, 11]}
SHEARED_SFORM = {"srow_y": [0, -0.5, 1, 2]}


def write_scan(path, **fields):
    """Write a scan whose qform and sform are AFFINE, then overwrite header `fields` without validation."""
    image = nib.Nifti1Image(create_noise(), AFFINE)
    image.set_qform(AFFINE, code=1)
    image.set_sform(AFFINE, code=1)
    content = image.to_bytes()
    header = nib.Nifti1Header(content[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + content[348:])
    return path


@pytest.mark.parametrize(
    "fields",
    [
        {"quatern_b": 1, "quatern_c": 7.7e-4},
        {"quatern_b": 1, "quatern_c": 7.7e-4, "sform_code": 0},
        {"quatern_b": 5},
        {"quatern_b": np.nan},
        {"srow_x": 0, "srow_y": 0, "srow_z": 0},
        {"pixdim": [0, 0.5, 0.5, 3, 0, 0, 0, 0]},
        {"scl_slope": 1, "scl_inter": np.nan},
        {"vox_offset": 0},
        {"xyzt_units": 255},
    ],
    ids=str,
)
def test_recoverable_header_defect_is_read(tmp_path, fields):
    image = read_image(write_scan(tmp_path / "a.nii", **fields))
    assert np.array_equal(image[0], create_noise())
    assert np.allclose(image.affine, AFFINE, atol=1e-3)
    assert sitk.ReadImage(write_case_mask(create_box_mask(), image, tmp_path)).GetSize() == create_box_mask().shape


def test_header_without_a_usable_form_is_refused(tmp_path):
    with pytest.raises(InputError, match="no usable spacing and orientation"):
        read_image(write_scan(tmp_path / "a.nii", sform_code=0, quatern_b=5))


@pytest.mark.parametrize(
    ("name", "encode"),
    [("a.nii.gz", bytes), ("a.nii", gzip.compress), ("a.nii.gz", lambda content: gzip.compress(content) + b"extra")],
    ids=["uncompressed", "compressed", "trailing_bytes"],
)
def test_compression_is_detected_from_content(tmp_path, name, encode):
    (tmp_path / name).write_bytes(encode(write_scan(tmp_path / "plain.nii").read_bytes()))
    assert np.array_equal(read_image(tmp_path / name)[0], create_noise())


def test_big_endian_file_is_read(tmp_path):
    nib.save(nib.Nifti1Image(create_noise(), OBLIQUE_AFFINE, nib.Nifti1Header(endianness=">")), tmp_path / "a.nii")
    assert_same_in_world(read_image(tmp_path / "a.nii"), create_noise(), OBLIQUE_AFFINE)


def test_rgb_voxels_are_three_channels(tmp_path):
    colours = create_noise((4, 5, 3)).astype(np.uint8)
    voxels = colours.view([("R", "u1"), ("G", "u1"), ("B", "u1")])[..., 0]
    assert np.array_equal(read_image(write_nifti_file(tmp_path / "a.nii", voxels)), np.moveaxis(colours, -1, 0))


def test_zero_pixdim_without_sform_is_unknown_spacing(tmp_path):
    path = write_scan(tmp_path / "a.nii", sform_code=0, qform_code=0, pixdim=0)
    assert read_image(path).meta["spacing_known"] is False


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
@pytest.mark.parametrize(
    "fields",
    [{"qform_code": 0, "sform_code": 0}, SHIFTED_SFORM, SHEARED_SFORM, {"qform_code": 0, "srow_x": [2, 0, 0, 1]}],
    ids=str,
)
def test_label_saved_by_itk_is_aligned(tmp_path, fields, suffix):
    scan_path = write_scan(tmp_path / "a.nii", **fields)
    label = sitk.Cast(sitk.ReadImage(scan_path) > 500, sitk.sitkUInt8)
    sitk.WriteImage(label, tmp_path / f"label{suffix}")
    assert np.array_equal(read_label(tmp_path / f"label{suffix}", like=read_image(scan_path))[0], create_noise() > 500)


def test_label_on_neither_form_is_refused(tmp_path):
    image = read_image(write_scan(tmp_path / "a.nii", **SHIFTED_SFORM))
    with pytest.raises(InputError, match="origins differ"):
        read_label(write_nifti_file(tmp_path / "label.nii", create_box_mask(), AFFINE + 5 * np.eye(4, k=3)), like=image)


def test_label_that_fits_mirrored_forms_is_ambiguous(tmp_path):
    image = read_image(write_scan(tmp_path / "a.nii", sform_code=2, srow_x=[-0.5, 0, 0, 6.5]))
    with pytest.raises(InputError, match="ambiguous"):
        read_label(write_nifti_file(tmp_path / "label.nii", create_box_mask(), AFFINE), like=image)


@pytest.mark.parametrize("shear", [1e-3, 1])
def test_itk_opens_the_mask_of_a_sheared_scan_without_qform(tmp_path, shear):
    image = read_image(write_scan(tmp_path / "a.nii", qform_code=0, srow_y=[0, -0.5, shear, 2]))
    mask = sitk.ReadImage(write_case_mask(create_box_mask(), image, tmp_path))
    assert np.array_equal(sitk.GetArrayFromImage(mask).T, create_box_mask())


def test_sform_overrides_qform_and_the_mask_stores_both(tmp_path, caplog):
    scan = nib.Nifti1Image(create_noise(), AXIS_ALIGNED_AFFINE)
    scan.set_qform(AXIS_ALIGNED_AFFINE + np.eye(4, k=3) * 10, code=1)
    scan.header["descrip"] = b"Jane Winterbottom"
    nib.save(scan, tmp_path / "a.nii")
    image = read_image(tmp_path / "a.nii")
    assert np.allclose(image.affine, AXIS_ALIGNED_AFFINE)
    assert "qform and sform disagree" in caplog.text
    header = nib.load(write_case_mask(create_box_mask(), image, tmp_path)).header
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(getattr(header, form)(coded=True), getattr(scan.header, form)(coded=True))
    assert header["descrip"] == b""


def test_voxel_size_comes_from_pixdim_when_the_sform_lacks_it(tmp_path, caplog):
    scan = nib.Nifti1Image(create_noise(), np.diag([-1.0, -1, 1, 1]))
    scan.header.set_zooms((1.56, 1.56, 10))
    nib.save(scan, tmp_path / "a.nii")
    image = read_image(tmp_path / "a.nii")
    assert np.allclose(image.pixdim, (1.56, 1.56, 10))
    assert "pixdim" in caplog.text
    mask = nib.load(write_case_mask(create_box_mask(), image, tmp_path))
    assert np.array_equal(mask.affine, scan.affine)
    assert mask.header.get_zooms() == scan.header.get_zooms()


@pytest.mark.parametrize("error", [0.0001, 3 * np.tan(np.radians(10))], ids=["rounding", "shear"])
def test_non_orthogonal_axes_are_preserved(tmp_path, error):
    affine = OBLIQUE_AFFINE + np.eye(4, k=2) * [0, 0, error, 0]
    image = read_image(write_nifti_file(tmp_path / "a.nii", affine=affine))
    nifti_path = write_case_mask(create_box_mask(), image, tmp_path)
    assert np.array_equal(nib.load(nifti_path).affine, nib.load(tmp_path / "a.nii").affine)
    nrrd_path = write_case_mask(create_box_mask(), image, tmp_path, "nrrd")
    assert_same_in_world(read_label(nrrd_path), create_box_mask(), affine)


def test_metres_become_millimetres(tmp_path):
    scan = nib.Nifti2Image(create_noise(), np.diag([0.001, 0.001, 0.003, 1]))
    scan.header.set_xyzt_units("meter")
    nib.save(scan, tmp_path / "a.nii")
    image = read_image(tmp_path / "a.nii")
    assert np.allclose(image.pixdim, (1, 1, 3))
    mask_path = write_case_mask(create_box_mask(), image, tmp_path)
    assert np.array_equal(read_label(mask_path, like=image)[0], create_box_mask())


def test_mask_of_a_scaled_scan_has_no_scaling(tmp_path):
    scan = nib.Nifti1Image(create_noise(), AXIS_ALIGNED_AFFINE)
    scan.header.set_slope_inter(0.37, 5)
    nib.save(scan, tmp_path / "a.nii")
    image = read_image(tmp_path / "a.nii")
    assert np.allclose(image[0], create_noise() * 0.37 + 5)
    stored = nib.load(write_case_mask(create_box_mask(), image, tmp_path)).dataobj
    assert (stored.slope, stored.inter, stored.dtype) == (1, 0, np.uint8)
    assert np.array_equal(stored, create_box_mask())
