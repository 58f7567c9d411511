"""The grid of a DICOM series."""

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
    write_dicom_series,
    write_nifti_file,
)

SHEARED = OBLIQUE_AFFINE + np.outer(OBLIQUE_AFFINE[:, 1], [0, 0, 1, 0])
DESCENDING = OBLIQUE_AFFINE * [1, 1, -1, 1]
SAGITTAL = AXIS_ALIGNED_AFFINE[[2, 0, 1, 3]]
ZONES = create_box_mask() + 2 * create_box_mask()[::-1, :, ::-1]


def read_with_itk(directory):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))


@pytest.mark.parametrize("affine", [OBLIQUE_AFFINE, DESCENDING, SAGITTAL, SHEARED])
def test_series_has_its_world_coordinates(tmp_path, affine):
    image = read_image(write_dicom_series(tmp_path, create_noise(), affine, RescaleSlope=2, RescaleIntercept=-1000))
    assert_same_in_world(image, create_noise() * 2 - 1000, affine)
    assert image.meta["slice_axis"] == 2


@pytest.mark.parametrize("mask_format", ["nifti", "nrrd", "dicom-seg"])
@pytest.mark.parametrize("affine", [OBLIQUE_AFFINE, DESCENDING, SAGITTAL, SHEARED])
def test_mask_has_the_world_coordinates_of_its_series(tmp_path, affine, mask_format):
    image = read_image(write_dicom_series(tmp_path / "scan", create_noise(), affine))
    mask = read_label(write_nifti_file(tmp_path / "zones.nii", ZONES, affine), like=image)
    path = write_case_mask(mask[0], image, tmp_path, mask_format, ["a", "b"])
    assert_same_in_world(read_label(path), ZONES, affine)
    assert np.array_equal(read_label(path, like=image), mask)


def test_itk_reads_the_mask_of_a_tilted_series_on_the_grid_of_the_series(tmp_path):
    image = read_image(write_dicom_series(tmp_path / "scan", create_noise(), SHEARED))
    mask = sitk.ReadImage(write_case_mask(create_box_mask(), image, tmp_path))
    scan = read_with_itk(tmp_path / "scan")
    for index in [(0, 0, 0), (11, 9, 7)]:
        assert np.allclose(
            mask.TransformIndexToPhysicalPoint(index), scan.TransformIndexToPhysicalPoint(index), atol=0.01
        )


@pytest.mark.parametrize("name", ["label.nii.gz", "label.nrrd"])
def test_label_saved_by_itk_for_a_tilted_series_is_aligned(tmp_path, name):
    image = read_image(write_dicom_series(tmp_path / "scan", create_noise(), SHEARED))
    sitk.WriteImage(read_with_itk(tmp_path / "scan") > 500, tmp_path / name)
    assert np.array_equal(read_label(tmp_path / name, like=image), image > 500)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "mixed orientations"),
        ({"PixelSpacing": [2, 2]}, "differ in pixel spacing"),
        ({"PixelSpacing": None}, "no pixel spacing"),
        ({"Rows": 5}, "differ in size"),
        ({"ImagePositionPatient": [5, 0, 12]}, "shifted against each other"),
        ({"ImagePositionPatient": [0, 0, 18]}, "unevenly spaced"),
        ({"ImagePositionPatient": [0, 0, 9]}, "same position"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "MOSAIC"]}, "mosaic"),
    ],
)
def test_inconsistent_slice_is_refused_by_file_name(tmp_path, change, message):
    write_dicom_series(tmp_path, SeriesInstanceUID="1.2")
    write_dicom_series(tmp_path, z_positions=[12], prefix="OUTLIER", SeriesInstanceUID="1.2", **change)
    with pytest.raises(InputError, match=message) as error:
        read_image(tmp_path)
    assert "OUTLIER0" in str(error.value)


@pytest.mark.parametrize(
    ("z_positions", "message"),
    [((0, 3, 9, 12), "gap from 3 to 9 mm"), ((0, 3, 9), "gap from 3 to 9 mm"), ((0, 3, 0, 3), "time series")],
)
def test_irregular_positions_are_refused(tmp_path, z_positions, message):
    with pytest.raises(InputError, match=message):
        read_image(write_dicom_series(tmp_path, z_positions=z_positions))


@pytest.mark.parametrize(("z_positions", "step"), [((0, 3.0001, 5.9999, 9), 3), ((0, 0.6, 1.3, 1.9, 2.5), 0.625)])
def test_rounded_positions_are_read_without_a_warning(tmp_path, caplog, z_positions, step):
    assert read_image(write_dicom_series(tmp_path, z_positions=z_positions)).pixdim[2] == pytest.approx(step)
    assert not caplog.text
