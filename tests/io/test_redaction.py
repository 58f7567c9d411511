import logging

import pytest

from clms_monai import redaction
from clms_monai.errors import InputError
from clms_monai.io import check_cases, find_cases
from tests.io.discovery.factories import create_empty_files, find_manifest_cases
from tests.io.factories import create_dicom_dataset, create_noise, write_dicom_file, write_dicom_series


@pytest.fixture(autouse=True)
def clear_registry(monkeypatch):
    monkeypatch.setattr(redaction, "_phi_components", set())


def assert_no_phi(text):
    for value in ("winterbottom", "jane", "1950-01-31", "mrn4711"):
        assert value not in text.lower()


@pytest.mark.parametrize("name", ["WINTERBOTTOM_JANE_123", "Winterbottom^J", "WinterbottomJane", "x_1950-01-31"])
@pytest.mark.parametrize("source", ["directory", "manifest"])
def test_phi_reaches_no_id_log_or_error(tmp_path, caplog, name, source):
    caplog.set_level(logging.INFO, logger="clms_monai")
    write_dicom_series(tmp_path / name, z_positions=(0, 3, 9), PatientID="MRN4711")
    (case,) = find_cases(tmp_path) if source == "directory" else find_manifest_cases(tmp_path, f"image\n{name}")
    with pytest.raises(InputError, match="gap") as error:
        check_cases([case], labels=False)
    assert_no_phi(f"{case.id} {case.patient} {caplog.text} {error.value}")


def test_manifest_id_without_phi_is_kept(tmp_path):
    write_dicom_series(tmp_path / "Winterbottom/t2")
    (case,) = find_manifest_cases(tmp_path, "image\nWinterbottom/t2")
    assert case.id == "t2"


def test_colliding_manifest_ids_are_hashed(tmp_path):
    write_dicom_series(tmp_path / "Winterbottom/t2")
    write_dicom_series(tmp_path / "Okafor/t2", PatientName="Okafor^Ada")
    cases = find_manifest_cases(tmp_path, "image\nWinterbottom/t2\nOkafor/t2")
    assert [case.id[:5] for case in cases] == ["scan-", "scan-"]


def test_hashed_id_is_unchanged_when_the_data_moves(tmp_path):
    write_dicom_series(tmp_path / "old/Winterbottom")
    (case,) = find_manifest_cases(tmp_path / "old", "image\nWinterbottom")
    (moved_case,) = find_cases((tmp_path / "old").rename(tmp_path / "new") / "cases.csv")
    assert moved_case.id == case.id


def test_single_dicom_file_gets_an_id_without_phi(tmp_path):
    (case,) = find_cases(write_dicom_file(create_dicom_dataset(create_noise((4, 4))), tmp_path / "Winterbottom.dcm"))
    assert_no_phi(case.id)


def test_converted_scan_beside_dicom_gets_an_id_without_phi(tmp_path):
    write_dicom_series(tmp_path / "dicom/p1")
    cases = find_cases(create_empty_files(tmp_path, "converted/Winterbottom_t2.nii"))
    assert [case.id[:5] for case in cases] == ["p1", "scan-"]


def test_paths_of_a_named_case_are_redacted_before_it_is_read(tmp_path):
    write_dicom_series(tmp_path / "Winterbottom")
    (case,) = find_manifest_cases(tmp_path, "case,image,label\na,Winterbottom,masks/jane.nii.gz")
    assert str(InputError(f"{case.images[0]} and {case.label}")) == f"{tmp_path}/*** and {tmp_path}/masks/***"
