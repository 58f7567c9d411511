"""DICOM series selection, rescaling and image types."""

import shutil

import numpy as np
import pydicom
import pytest
from pydicom import uid

from clms_monai.errors import InputError
from clms_monai.io import read_image, read_label
from tests.io import factories
from tests.io.factories import (
    AXIS_ALIGNED_AFFINE,
    LPS_TO_RAS_AFFINE,
    assert_same_in_world,
    create_dicom_dataset,
    create_noise,
    write_case_mask,
    write_dicom_file,
    write_dicom_series,
)

SAGITTAL = AXIS_ALIGNED_AFFINE[[2, 0, 1, 3]]


@pytest.fixture
def two_series_directory(tmp_path):
    write_dicom_series(tmp_path, create_noise((12, 10, 4)), prefix="A")
    write_dicom_series(
        tmp_path,
        create_noise((12, 10, 6)),
        prefix="B",
        SeriesDescription="ADC",
        SeriesNumber=7,
        SeriesInstanceUID="1.2.7",
    )
    return tmp_path


def test_several_series_are_listed(two_series_directory):
    with pytest.raises(InputError, match=r"(?s)2 series.*'t2 tra' \(4 slices.*'ADC' \(6 slices"):
        read_image(two_series_directory)


@pytest.mark.parametrize("selector", ["1.2.7", "adc", "AD", "a*c", 7])
def test_series_is_selected(two_series_directory, selector):
    assert read_image(two_series_directory, series=selector).shape[-1] == 6


def test_unmatched_selector_lists_the_series(two_series_directory):
    with pytest.raises(InputError, match=r"(?s)no series matches 'dwi'.*ADC"):
        read_image(two_series_directory, series="dwi")


def test_colour_image_has_three_channels_and_unknown_spacing(tmp_path):
    colours = create_noise((4, 6, 3)).astype(np.uint8)
    image = read_image(
        write_dicom_file(create_dicom_dataset(colours, PhotometricInterpretation="RGB"), tmp_path / "a.dcm")
    )
    assert np.array_equal(image, colours.T)
    assert not image.meta["spacing_known"]


def test_cine_loop_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"4 frames without positions \(frame 1 of a.dcm"):
        read_image(write_dicom_file(create_dicom_dataset(create_noise((4, 6, 3))), tmp_path / "a.dcm"))


def test_modality_lut_is_applied(tmp_path):
    dataset = create_dicom_dataset(np.array([[0, 1, 2]], np.uint16), ModalityLUTSequence=[pydicom.Dataset()])
    dataset.ModalityLUTSequence[0].add_new("LUTDescriptor", "US", [3, 0, 16])
    dataset.ModalityLUTSequence[0].add_new("LUTData", "US", [10, 500, 40000])
    assert read_image(write_dicom_file(dataset, tmp_path / "a.dcm")).ravel().tolist() == [10, 500, 40000]


def test_series_without_modality_is_read(tmp_path):
    assert np.array_equal(read_image(write_dicom_series(tmp_path, create_noise(), Modality=None))[0], create_noise())


def test_duplicate_files_and_localizers_are_excluded(tmp_path):
    write_dicom_series(tmp_path, SeriesInstanceUID="1.2")
    write_dicom_series(
        tmp_path,
        create_noise((5, 5, 1)),
        SAGITTAL,
        prefix="X",
        SeriesInstanceUID="1.2",
        ImageType=["DERIVED", "LOCALIZER"],
    )
    shutil.copy(tmp_path / "IM1", tmp_path / "IM1 (copy)")
    assert read_image(tmp_path).shape == (1, 12, 10, 4)


@pytest.mark.parametrize("name", ["IM0", "IM2"])
def test_rescale_is_applied_per_slice(tmp_path, name):
    expected = create_noise((12, 10, 4)).astype(float)
    dataset = pydicom.dcmread(write_dicom_series(tmp_path) / name)
    dataset.RescaleSlope = 100.5
    write_dicom_file(dataset, tmp_path / name)
    expected[..., round(dataset.ImagePositionPatient[2] / 3)] *= 100.5
    assert np.array_equal(read_image(tmp_path)[0], expected)


def test_datasets_without_a_preamble_are_read(tmp_path):
    for path in list(write_dicom_series(tmp_path, create_noise()).iterdir()):
        dataset = pydicom.Dataset(pydicom.dcmread(path))
        pydicom.dcmwrite(path, dataset, implicit_vr=True, little_endian=True)
    assert np.array_equal(read_image(tmp_path)[0], create_noise())


def test_enhanced_frames_are_sorted_and_rescaled(tmp_path):
    array = create_noise((12, 10, 4))
    order = [1, 3, 0, 2]
    image = read_image(factories.write_enhanced_dicom(tmp_path / "scan", array, z_positions=(6, 0, 9, 3)))
    assert_same_in_world(image, (array * [1, 2, 3, 4])[..., order], LPS_TO_RAS_AFFINE @ AXIS_ALIGNED_AFFINE)
    assert np.array_equal(read_label(write_case_mask(array % 2, image, tmp_path, "seg"), like=image)[0], array % 2)


@pytest.mark.parametrize("mask_format", [None, "nifti", "nrrd", "seg"])
def test_monochrome1_radiograph_is_inverted_and_its_mask_aligns(tmp_path, mask_format):
    dataset = create_dicom_dataset(
        np.array([[10, 20, 50]], np.uint16),
        SOPClassUID=uid.ComputedRadiographyImageStorage,
        PhotometricInterpretation="MONOCHROME1",
        ImagerPixelSpacing=[0.2, 0.1],
        FrameOfReferenceUID=None,
        PatientOrientation=["L", "F"],
    )
    image = read_image(write_dicom_file(dataset, tmp_path / "a.dcm"))
    assert (image.tolist(), image.pixdim.tolist()) == ([[[50], [40], [10]]], [0.1, 0.2])
    mask_path = write_case_mask(image[0] > 45, image, tmp_path, mask_format)
    assert np.array_equal(read_label(mask_path, like=image), image > 45)


def test_rtstruct_is_refused_with_conversion_advice(tmp_path):
    dataset = create_dicom_dataset(create_noise((2, 2)), SOPClassUID=uid.RTStructureSetStorage, Modality="RTSTRUCT")
    del dataset.PixelData
    for path in (write_dicom_file(dataset, tmp_path / "contours.dcm"), tmp_path):
        with pytest.raises(InputError, match="RTSTRUCT.*plastimatch"):
            read_label(path)
