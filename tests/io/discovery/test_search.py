import logging

import pytest

from clms_monai.errors import InputError
from clms_monai.io import check_cases
from tests.io.discovery.factories import MANIFEST_TEXT, create_empty_files, find_labels_by_id, find_manifest_cases
from tests.io.factories import create_box_mask, write_nifti_file


def test_single_scan_is_named_after_its_file(tmp_path):
    create_empty_files(tmp_path, "case.07.nii.gz")
    assert find_labels_by_id(tmp_path / "case.07.nii.gz") == {"case.07": None}


def test_site_and_split_select_cases(tmp_path):
    cases = find_manifest_cases(tmp_path, MANIFEST_TEXT, site="zürich", split="Testing")
    assert [case.id for case in cases] == ["7"]


def test_selection_logs_the_case_counts(tmp_path, caplog):
    caplog.set_level(logging.INFO, logger="clms_monai")
    find_manifest_cases(tmp_path, MANIFEST_TEXT, site="ucl")
    assert caplog.messages == ["Selected the 1 of 3 cases with site='ucl'."]


def test_site_names_the_cases_of_a_manifest_without_sites(tmp_path):
    (case,) = find_manifest_cases(tmp_path, "image\na.nii", site="new")
    assert case.site == "new"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (MANIFEST_TEXT, {"site": "x"}, "no case has the site 'x'. It has: Zürich, ucl"),
        (MANIFEST_TEXT, {"site": "ucl", "split": "train"}, "no case has the split 'train'"),
        ("site,image\nx,a.nii\n,b.nii", {"site": "x"}, "the site of these cases is empty: b"),
        ("case,image\nA,a.nii\na,b.nii", {}, "'A' is used 2 times"),
        ("patient,split,image\np,train,a.nii\np,test,b.nii", {}, "same patient.*patient p. in train.*in test"),
        ("case,split,image\na,train,a.nii\nb,test,a.nii", {}, "same scan is in more than one split"),
    ],
)
def test_invalid_selection_is_refused(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        find_manifest_cases(tmp_path, content, **options)


@pytest.fixture
def invalid_cases(tmp_path):
    write_nifti_file(tmp_path / "a.nii")
    write_nifti_file(tmp_path / "short.nii", create_box_mask()[..., :6])
    rows = "case,image,label\na,a.nii,short.nii\nb,a.nii,no_label.nii\nc,a.nii,\nd,no_scan.nii,short.nii"
    return find_manifest_cases(tmp_path, rows)


def test_header_validation_reports_all_problems(invalid_cases):
    with pytest.raises(InputError, match="(?s)4 problems.*case a.*shape.*no_label.nii.*c: has no label.*no_scan.nii"):
        check_cases(invalid_cases, labels=True)


def test_header_validation_can_skip_labels(invalid_cases):
    check_cases(invalid_cases[:3], labels=False)
