import numpy as np
import pydicom
import pytest

from clms_monai.io import Case, read_image, read_label
from clms_monai.io.formats.dicom.seg_writer import write_seg
from tests.io.factories import create_box_mask, create_dicom_sequence, write_dicom_series

MASK = create_box_mask((12, 10, 4))


def write_seg_of_series(directory, segments=None, mask=MASK, **attributes):
    case = Case("a", (write_dicom_series(directory / "scan", **attributes),))
    write_seg(directory / "a.dcm", mask, case, segments or {1: "gland"})
    return directory / "a.dcm"


@pytest.mark.parametrize(
    ("character_set", "text"), [("ISO_IR 100", "Schädel"), ("ISO_IR 144", "Череп"), ("ISO_IR 192", "頭蓋")]
)
def test_source_text_is_unchanged(tmp_path, character_set, text):
    codes = create_dicom_sequence(CodeValue="1", CodingSchemeDesignator="99X", CodeMeaning=text)
    attributes = {"ProcedureCodeSequence": codes, "StudyDescription": text, "PatientName": text}
    seg = pydicom.dcmread(write_seg_of_series(tmp_path, SpecificCharacterSet=character_set, **attributes))
    assert [seg.ProcedureCodeSequence[0].CodeMeaning, seg.StudyDescription, seg.PatientName] == [text] * 3


def test_source_without_modality_is_accepted(tmp_path):
    path = write_seg_of_series(tmp_path, Modality=None)
    assert np.array_equal(read_label(path, like=read_image(tmp_path / "scan"))[0], MASK)


def test_segments_are_numbered_consecutively(tmp_path):
    seg = pydicom.dcmread(write_seg_of_series(tmp_path, {1: "core", 4: "rim"}, 4 * MASK))
    segments = [(segment.SegmentNumber, segment.SegmentLabel) for segment in seg.SegmentSequence]
    assert segments == [(1, "core"), (2, "rim")]


def test_name_beyond_the_dicom_length_limit_still_matches_its_class(tmp_path):
    name = "posterior " * 8
    path = write_seg_of_series(tmp_path, {1: name})
    assert np.array_equal(read_label(path, classes=["other", name])[0], 2 * MASK)
