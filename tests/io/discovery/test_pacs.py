import numpy as np
import pytest

from clms_monai.errors import InputError
from clms_monai.io import find_cases, read_case, read_image, read_label
from clms_monai.io.formats.dicom import series as dicom_series
from tests.io.discovery.factories import create_empty_files, find_labels_by_id, find_manifest_cases
from tests.io.factories import (
    create_box_mask,
    create_dicom_dataset,
    create_noise,
    write_case_mask,
    write_dicom_file,
    write_dicom_series,
)


@pytest.fixture
def export_directory(tmp_path):
    for patient in ("p1", "p2"):
        write_dicom_series(tmp_path / patient / "t2", PatientID=patient)
        write_dicom_series(
            tmp_path / patient / "sag", PatientID=patient, SeriesDescription="t2 tra sag", SeriesNumber=2
        )
        write_dicom_series(
            tmp_path / patient / "loc", PatientID=patient, SeriesDescription="loc", ImageType=["A", "LOCALIZER"]
        )
        write_dicom_file(
            create_dicom_dataset(create_noise((4, 4)), PatientID=patient, SeriesDescription="Dose"),
            tmp_path / patient / "screen",
        )
    other_names = ["README.TXT", "autorun.inf", "p1_zones.nii.gz", "p1/t2/Thumbs.db", "viewer/logo.png"]
    return create_empty_files(tmp_path, *other_names)


@pytest.fixture
def flat_directory(tmp_path):
    for number in (1, 2, 3):
        patient = str(number)
        write_dicom_series(
            tmp_path / "all",
            create_noise(seed=number),
            prefix=patient,
            PatientID=patient,
            SeriesInstanceUID=f"1.{number}",
        )
    return tmp_path / "all"


def test_different_series_of_a_study_require_a_selector(export_directory):
    with pytest.raises(InputError, match="(?s)several series.*'series'.*'t2 tra sag'.*'t2 tra'"):
        find_cases(export_directory)


def test_selector_that_matches_different_series_is_refused(export_directory):
    with pytest.raises(InputError, match="several series that match 't2'"):
        find_cases(export_directory, series="t2")


def test_exact_description_selects_one_series_of_each_patient(export_directory):
    cases = find_cases(export_directory, series="T2 TRA")
    assert [case.id for case in cases] == ["p1_t2", "p2_t2"]
    assert cases[0].patient != cases[1].patient
    assert read_case(cases[0]).shape == (1, 12, 10, 4)


def test_skipped_files_are_logged(export_directory, caplog):
    find_cases(export_directory, series="t2 tra")
    for expected in ("series 't2 tra sag': 2", "localizer series 'loc': 2", ".txt files: 1", "2D images beside"):
        assert expected in caplog.text


def test_selector_all_makes_each_volume_a_case(export_directory):
    assert list(find_labels_by_id(export_directory, series="all")) == ["p1_sag", "p1_t2", "p2_sag", "p2_t2"]


def test_repeated_sequence_in_one_directory_requires_a_selector(tmp_path):
    write_dicom_series(tmp_path / "p", prefix="A", SeriesNumber=4)
    write_dicom_series(tmp_path / "p", prefix="B", SeriesNumber=5)
    with pytest.raises(InputError, match="several series"):
        find_cases(tmp_path)
    assert list(find_labels_by_id(tmp_path, series="t2")) == ["p_4", "p_5"]


def test_flat_export_has_a_case_for_each_patient(flat_directory):
    assert len(find_cases(flat_directory)) == 3


def test_directory_shared_by_manifest_rows_is_indexed_once(flat_directory, monkeypatch):
    cases = find_manifest_cases(flat_directory.parent, "image,series\nall,1.1\nall,1.3")
    monkeypatch.delattr(dicom_series, "index_files")
    assert np.array_equal(read_case(cases[1])[0], create_noise(seed=3))


def test_unknown_series_fails_only_its_own_row(flat_directory):
    _, unknown_case = find_manifest_cases(flat_directory.parent, "image,series\nall,1.1\nall,1.4")
    with pytest.raises(InputError, match="no series matches '1.4'"):
        read_case(unknown_case)


def test_series_in_several_directories_is_one_case(tmp_path):
    write_dicom_series(tmp_path / "p/000", z_positions=(0, 3), SeriesInstanceUID="1.2")
    write_dicom_series(tmp_path / "p/001", z_positions=(6, 9), SeriesInstanceUID="1.2")
    (case,) = find_cases(tmp_path)
    assert read_case(case).shape[-1] == 4


def test_each_file_of_a_2d_series_is_a_case(tmp_path):
    for eye in ("left", "right"):
        write_dicom_file(create_dicom_dataset(create_noise((4, 6)), SeriesInstanceUID="1.3"), tmp_path / f"p/{eye}.dcm")
    assert list(find_labels_by_id(tmp_path)) == ["p_left", "p_right"]


def test_seg_is_the_label_of_its_referenced_series(tmp_path):
    image = read_image(write_dicom_series(tmp_path / "p/t2", create_noise()))
    write_case_mask(create_box_mask(), image, tmp_path / "p/300", "seg")
    (case,) = find_cases(tmp_path)
    assert np.array_equal(read_label(case.label, like=read_case(case))[0], create_box_mask())
