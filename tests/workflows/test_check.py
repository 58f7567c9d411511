"""The tables, contact sheet and manifest of `check`, and the problems that it reports."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from clms_monai.errors import InputError
from clms_monai.io import find_cases, read_case
from clms_monai.workflows.check import check
from tests.io.factories import create_box_mask, create_noise, write_dicom_series, write_image_2d, write_nifti_file


@pytest.fixture
def manifest_path(tmp_path):
    write_nifti_file(tmp_path / "a.nii")
    write_nifti_file(tmp_path / "b.nii", create_noise((12, 10, 9)))
    write_nifti_file(tmp_path / "a_seg.nii", create_box_mask() * 2)
    write_image_2d(tmp_path / "c.png", create_noise((20, 30, 3)).astype(np.uint8))
    (tmp_path / "cases.csv").write_text("site,image,label\nx,a.nii,a_seg.nii\nx,b.nii,\ny,c.png,")
    return tmp_path / "cases.csv"


@pytest.fixture
def labelled_directory(tmp_path):
    for name in "abcde":
        write_nifti_file(tmp_path / f"data/{name}.nii")
        write_nifti_file(tmp_path / f"data/{name}_seg.nii", create_box_mask())
    return tmp_path / "data"


def test_returns_a_row_for_each_case(manifest_path):
    table = check(manifest_path)
    assert list(table["case"]) == ["a", "b", "c"]
    assert list(table["shape"]) == ["12 x 10 x 8", "12 x 10 x 9", "30 x 20"]


def test_prints_the_site_table(manifest_path, capsys):
    check(manifest_path)
    stdout = capsys.readouterr().out
    for expected in ("12 x 10 x 8-9", "0.5 x 0.75 x 3", "0 to 999", "0, 2", "30 x 20", "No problems in 3 cases"):
        assert expected in stdout


def test_writes_the_site_table(manifest_path, tmp_path):
    check(manifest_path, output=tmp_path / "out")
    assert list(pd.read_csv(tmp_path / "out/sites.csv")["cases"]) == [2, 1]


def test_contact_sheet_outlines_only_the_labelled_scan(manifest_path, tmp_path):
    check(manifest_path, output=tmp_path / "out")
    is_coloured = np.ptp(np.asarray(Image.open(tmp_path / "out/contact_sheet.png")), axis=2) > 0
    assert is_coloured[:, :192].any()
    assert not is_coloured[:, 192:384].any()


def test_reports_all_problems_at_once(tmp_path):
    write_nifti_file(tmp_path / "a.nii")
    write_nifti_file(tmp_path / "nan.nii", create_noise() * np.nan)
    write_nifti_file(tmp_path / "seven.nii", create_box_mask() * 7)
    rows = "patient,split,image,label\np,train,a.nii,seven.nii\np,test,nan.nii,\nq,test,no_scan.nii,no_label.nii"
    (tmp_path / "cases.csv").write_text(rows)
    with pytest.raises(InputError, match="(?s)5 problems.*same patient.*value.* 7.*NaN.*no_scan.nii.*no_label.nii"):
        check(tmp_path / "cases.csv", classes=["gland"], output=tmp_path / "out")
    assert pd.read_csv(tmp_path / "out/scans.csv")["problem"].notna().all()


def test_input_manifest_is_not_overwritten(manifest_path, tmp_path):
    content = manifest_path.read_text()
    with pytest.raises(InputError, match="scans.csv: already holds"):
        check(manifest_path.rename(tmp_path / "scans.csv"), output=tmp_path)
    assert (tmp_path / "scans.csv").read_text() == content
    assert not (tmp_path / "sites.csv").exists()


def test_rerun_replaces_its_own_output(manifest_path, tmp_path):
    check(manifest_path, output=tmp_path / "out")
    check(manifest_path, output=tmp_path / "out", site="y")
    assert list(pd.read_csv(tmp_path / "out/scans.csv")["case"]) == ["c"]


def test_manifest_cannot_replace_an_output_table(manifest_path, tmp_path):
    with pytest.raises(InputError, match="also the path of a table"):
        check(manifest_path, output=tmp_path / "out", manifest=tmp_path / "out/scans.csv")


def test_unlabelled_cases_get_no_split(tmp_path):
    for patient in "123":
        write_dicom_series(tmp_path / "export" / patient, PatientID=patient)
    check(tmp_path / "export", manifest=tmp_path / "cases.csv")
    assert [case.split for case in find_cases(tmp_path / "cases.csv")] == [None, None, None]


def test_printed_splits_are_those_of_the_manifest(labelled_directory, tmp_path):
    check(labelled_directory, manifest=tmp_path / "cases.csv", output=tmp_path / "out")
    assert pd.read_csv(tmp_path / "cases.csv")["split"].value_counts().to_dict() == {"train": 4, "test": 1}
    assert sorted(pd.read_csv(tmp_path / "out/sites.csv")["splits"][0].split(", ")) == ["1 test", "4 train"]


def test_manifest_of_an_export_can_be_moved(tmp_path):
    write_dicom_series(tmp_path / "old/export/p")
    check(tmp_path / "old/export", manifest=tmp_path / "old/lists/cases.csv", site="=here")
    (case,) = find_cases((tmp_path / "old").rename(tmp_path / "new") / "lists/cases.csv", site="=here")
    assert read_case(case).shape == (1, 12, 10, 4)


def test_existing_manifest_is_accepted_only_if_identical(labelled_directory, tmp_path):
    check(labelled_directory, manifest=tmp_path / "cases.csv")
    check(labelled_directory, manifest=tmp_path / "cases.csv")
    with pytest.raises(InputError, match="exists, and differs"):
        check(labelled_directory, manifest=tmp_path / "cases.csv", test_fraction=0.4)


def test_ignore_value_and_label_names_round_trip_through_the_manifest(tmp_path):
    label = create_box_mask()
    label[..., -1] = 2
    write_nifti_file(tmp_path / "imagesTr/a_0000.nii.gz")
    write_nifti_file(tmp_path / "labelsTr/a.nii.gz", label)
    content = {"channel_names": {"0": "T2"}, "labels": {"background": 0, "organ": 1, "ignore": 2}}
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    check(tmp_path, manifest=tmp_path / "cases.csv")
    (case,) = find_cases(tmp_path / "cases.csv")
    assert (case.ignore_value, case.label_names) == (2, {1: "organ"})
    assert check(tmp_path / "cases.csv")["label_values"][0] == "0, 1, ignore"


@pytest.mark.slow
def test_non_ascii_names_work_under_an_ascii_locale(tmp_path):
    write_nifti_file(tmp_path / "Ärzte/ü.nii")
    (tmp_path / "cases.csv").write_text("site,image\nZürich,Ärzte/ü.nii", encoding="utf-8")
    program = "from clms_monai.workflows.check import check; check('cases.csv', output='out', manifest='new.csv')"
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "new.csv").read_text(encoding="utf-8") == "case,site,patient,image\nü,Zürich,ü,Ärzte/ü.nii\n"
