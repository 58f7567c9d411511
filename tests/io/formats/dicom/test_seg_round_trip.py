"""DICOM SEG files exchanged with highdicom and dcmqi."""

import warnings

import highdicom as hd
import numpy as np
import pydicom
import pytest

from clms_monai.errors import InputError
from clms_monai.io import read_image, read_label
from tests.io import factories
from tests.io.factories import (
    OBLIQUE_AFFINE,
    assert_same_in_world,
    create_box_mask,
    create_noise,
    write_case_mask,
    write_dicom_series,
)

CLASS_NAMES = ["gland", "lésion 病"]
ZONES = create_box_mask() + 2 * create_box_mask()[::-1, :, ::-1]


@pytest.fixture
def oblique_image(tmp_path):
    return read_image(write_dicom_series(tmp_path / "scan", create_noise(), OBLIQUE_AFFINE))


def read_sorted_slices(directory):
    """Return the datasets of a series in ascending order along its normal."""
    datasets = [pydicom.dcmread(path) for path in directory.iterdir()]
    normal = np.cross(*np.reshape(datasets[0].ImageOrientationPatient, (2, 3)))
    return sorted(datasets, key=lambda dataset: normal @ dataset.ImagePositionPatient)


def test_highdicom_reads_the_pixels_and_names_of_the_seg(tmp_path, oblique_image):
    seg = hd.seg.segread(write_case_mask(ZONES, oblique_image, tmp_path, "dicom-seg", CLASS_NAMES))
    source_uids = [source.SOPInstanceUID for source in read_sorted_slices(tmp_path / "scan")]
    assert np.array_equal(seg.get_pixels_by_source_instance(source_uids, combine_segments=True).T, ZONES)
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == CLASS_NAMES


def test_seg_refers_to_its_source_series(tmp_path, oblique_image):
    seg = pydicom.dcmread(write_case_mask(ZONES, oblique_image, tmp_path, "seg", CLASS_NAMES))
    source = read_sorted_slices(tmp_path / "scan")[0]
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == source.SeriesInstanceUID
    assert (seg.PatientName, seg.StudyInstanceUID) == (source.PatientName, source.StudyInstanceUID)


def test_same_mask_gives_the_same_bytes(tmp_path, oblique_image):
    first_path = write_case_mask(ZONES, oblique_image, tmp_path / "first", "seg", CLASS_NAMES)
    second_path = write_case_mask(ZONES, oblique_image, tmp_path / "second", "seg", CLASS_NAMES)
    assert first_path.read_bytes() == second_path.read_bytes()


def test_different_masks_get_different_uids(tmp_path, oblique_image):
    first = pydicom.dcmread(write_case_mask(ZONES, oblique_image, tmp_path, "seg", CLASS_NAMES))
    second = pydicom.dcmread(write_case_mask(create_box_mask(), oblique_image, tmp_path, "seg", CLASS_NAMES))
    assert first.SOPInstanceUID != second.SOPInstanceUID


def test_dcmqi_reads_the_seg(tmp_path, oblique_image):
    pytest.importorskip("dcmqi")
    path = write_case_mask(create_box_mask(), oblique_image, tmp_path, "seg")
    assert_same_in_world(factories.read_with_dcmqi(path), create_box_mask(), OBLIQUE_AFFINE)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_seg_of_an_incompletely_anonymised_series_leaks_no_phi_in_warnings(tmp_path, caplog, recwarn):
    removed_attributes = {"FrameOfReferenceUID": None, "SliceThickness": None, "PatientID": None, "SeriesNumber": None}
    write_dicom_series(
        tmp_path / "scan",
        create_noise(),
        PatientName="Winterbottom",
        PatientBirthDate="1950-01-31",
        **removed_attributes,
    )
    caplog.clear()
    recwarn.clear()
    image = read_image(tmp_path / "scan")
    assert not read_label(write_case_mask(create_box_mask() * 0, image, tmp_path, "seg"), like=image).any()
    assert not caplog.text
    assert not [warning for warning in recwarn if "Winterbottom" in str(warning) or "1950" in str(warning)]


@pytest.fixture(params=["BINARY", "FRACTIONAL", "LABELMAP"])
def highdicom_seg_path(request, tmp_path):
    """A SEG of the series in `scan` that omits its empty frames. It is the only file in its directory."""
    empty_attributes = dict.fromkeys(("PatientSex", "StudyID", "StudyDate", "StudyTime", "AccessionNumber"), "")
    sources = read_sorted_slices(write_dicom_series(tmp_path / "scan", create_noise(), **empty_attributes))
    tissue = hd.sr.CodedConcept("85756007", "SCT", "Tissue")
    segments = [hd.seg.SegmentDescription(number, f"zone {number}", tissue, tissue, "MANUAL") for number in (1, 2)]
    path = factories.create_parent_directory(tmp_path / "label" / "1-1.dcm")
    with warnings.catch_warnings(action="ignore"):
        seg = hd.seg.Segmentation(sources, ZONES.T, request.param, segments, hd.UID(), 2, hd.UID(), 1, *"abcd")
        seg.save_as(path)
    return path


def test_highdicom_seg_without_empty_frames_is_read(tmp_path, highdicom_seg_path):
    assert np.array_equal(read_label(highdicom_seg_path.parent, like=read_image(tmp_path / "scan"))[0], ZONES)


def test_label_map_applies_to_the_segment_names_of_a_seg(tmp_path, highdicom_seg_path):
    label = read_label(highdicom_seg_path.parent, like=read_image(tmp_path / "scan"), label_map="Zone 2:1")
    assert np.array_equal(label[0], ZONES > 0)


def test_seg_of_another_grid_is_refused(tmp_path, highdicom_seg_path):
    image = read_image(write_dicom_series(tmp_path / "other", create_noise(), OBLIQUE_AFFINE))
    with pytest.raises(InputError, match="not on the image's grid|do not lie on"):
        read_label(highdicom_seg_path.parent, like=image)


def test_seg_is_refused_as_a_scan(highdicom_seg_path):
    with pytest.raises(InputError, match="a label, not a scan"):
        read_image(highdicom_seg_path)
