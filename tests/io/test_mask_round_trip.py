"""Masks and probabilities written for volumes."""

import pytest
import SimpleITK as sitk  # noqa: N813
import torch

from clms_monai.errors import InputError
from clms_monai.io import (
    Case,
    find_mask,
    parse_mask_format,
    read_case,
    read_image,
    read_label,
    read_probabilities,
    validate_mask_format,
    write_mask,
    write_probabilities,
)
from tests.io.factories import (
    OBLIQUE_AFFINE,
    assert_same_in_world,
    create_box_mask,
    create_noise,
    write_case_mask,
    write_itk_file,
    write_nifti_file,
)


@pytest.mark.parametrize("mask_format", ["nifti", "nrrd"])
@pytest.mark.parametrize(
    ("write_scan", "name"), [(write_nifti_file, "a.nii"), (write_nifti_file, "A.NII.GZ"), (write_itk_file, "a.mha")]
)
def test_mask_has_the_world_coordinates_of_its_scan(tmp_path, write_scan, name, mask_format):
    image = read_image(write_scan(tmp_path / name, create_noise(), OBLIQUE_AFFINE))
    path = write_case_mask(create_box_mask(), image, tmp_path, mask_format)
    assert find_mask(tmp_path, "case") == path
    assert_same_in_world(read_label(path), create_box_mask(), OBLIQUE_AFFINE)


@pytest.mark.parametrize("mask_format", ["nifti", "nrrd"])
def test_same_mask_gives_the_same_bytes(tmp_path, mask_format):
    image = read_image(write_nifti_file(tmp_path / "a.nii"))
    first = write_case_mask(create_box_mask(), image, tmp_path / "first", mask_format)
    second = write_case_mask(create_box_mask(), image, tmp_path / "second", mask_format)
    assert first.read_bytes() == second.read_bytes()


def test_slicer_segmentation_names_its_segments(tmp_path):
    path = write_case_mask(
        create_box_mask(), read_image(write_nifti_file(tmp_path / "a.nii")), tmp_path, "nrrd", ["gland", "lésion"]
    )
    image = sitk.ReadImage(path)
    assert path.name == "case.seg.nrrd"
    assert (image.GetMetaData("Segment1_Name"), image.GetMetaData("Segment1_LabelValue")) == ("lésion", "2")


@pytest.mark.parametrize("class_count", [1, 3])
def test_probabilities_round_trip(tmp_path, class_count):
    case = Case("a", (write_nifti_file(tmp_path / "a.nii", affine=OBLIQUE_AFFINE),))
    image = read_case(case)
    probabilities = torch.rand(class_count, 12, 10, 8)
    assert read_probabilities(tmp_path, "a", like=image) is None
    write_probabilities(probabilities, like=image, directory=tmp_path, case=case)
    assert torch.equal(read_probabilities(tmp_path, "a", like=image), probabilities)


@pytest.mark.parametrize(
    ("text", "expected"), [(None, None), (".nii.gz", "nifti"), ("seg.nrrd", "nrrd"), ("DICOM_SEG", "dicom-seg")]
)
def test_format_spellings_are_normalized(text, expected):
    assert parse_mask_format(text) == expected


@pytest.mark.parametrize(
    ("mask_format", "message"), [("seg", "is not DICOM"), ("png", "is a volume"), ("stl", "Choose from nifti")]
)
def test_format_that_cannot_store_the_mask_is_refused(tmp_path, mask_format, message):
    case = Case("a", (write_nifti_file(tmp_path / "a.nii"),))
    with pytest.raises(InputError, match=message):
        validate_mask_format(case, mask_format)


def test_a_mask_never_replaces_its_scan(tmp_path):
    case = Case("a", (write_nifti_file(tmp_path / "a.nii.gz"),))
    with pytest.raises(InputError, match="would replace it"):
        write_mask(create_box_mask(), like=read_case(case), folder=tmp_path, case=case, classes=["organ"])
