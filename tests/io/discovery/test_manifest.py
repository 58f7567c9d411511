import pytest

from clms_monai.errors import InputError
from clms_monai.io import Case, find_cases, write_csv
from clms_monai.io.discovery.manifest import create_manifest_table
from tests.io.discovery.factories import MANIFEST_TEXT, find_manifest_cases


def test_rows_become_cases(tmp_path):
    assert find_manifest_cases(tmp_path, MANIFEST_TEXT) == [
        Case("007", (tmp_path / "img/a.nii",), tmp_path / "seg/a.nii", "Zürich", "train"),
        Case("7", (tmp_path / "img/b.nii",), None, "Zürich", "test"),
        Case("NA", (tmp_path / "img/c.nii",), None, "ucl", "val"),
    ]


def test_windows_drive_path_is_resolved_below_the_manifest(tmp_path):
    (case,) = find_manifest_cases(tmp_path, f"image\nD:\\Studies\\{tmp_path.name}\\img\\a.nii")
    assert case.images == (tmp_path / "img/a.nii",)


def test_image_columns_are_in_numeric_order(tmp_path):
    (case,) = find_manifest_cases(tmp_path, "image_10,Image2,image\nc.nii,b.nii,a.nii")
    assert [path.name for path in case.images] == ["a.nii", "b.nii", "c.nii"]


def test_other_columns_are_kept(tmp_path):
    (case,) = find_manifest_cases(tmp_path, "image,tags,patient\na.nii,0 1,p")
    assert case.extra == {"tags": "0 1"}


def test_default_id_is_the_shortest_unique_path_suffix(tmp_path):
    cases = find_manifest_cases(tmp_path, "image\np1/t2.nii.gz\np2/t2.nii.gz\np3/1.2.840.nii")
    assert [case.id for case in cases] == ["p1_t2", "p2_t2", "1.2.840"]


@pytest.mark.parametrize("cell", ["NA", "-", "#N/A"])
def test_missing_value_marker_is_an_empty_label(tmp_path, cell):
    (case,) = find_manifest_cases(tmp_path, f"image,label\na.nii,{cell}")
    assert case.label is None


def test_site_keeps_its_first_spelling(tmp_path):
    cases = find_manifest_cases(tmp_path, "site,image\nUCL,a.nii\nucl,b.nii")
    assert [case.site for case in cases] == ["UCL", "UCL"]


@pytest.mark.parametrize("split", ["trian", "tset", "traning", "tests", "validaton"])
def test_misspelled_split_is_refused(tmp_path, split):
    with pytest.raises(InputError, match=f"row 2: the split '{split}' is not train, val or test"):
        find_manifest_cases(tmp_path, f"split,image\n{split},a.nii")


@pytest.mark.parametrize("split", ["external", "test2", "pretrain", "eval", "rest", "brain", "val_2", "0"])
def test_custom_split_is_kept(tmp_path, split):
    (case,) = find_manifest_cases(tmp_path, f"split,image\n{split},a.nii")
    assert case.split == split


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("case,image\n", "no cases"),
        ("case,image\na,a.nii\nb,", "row 3: the 'image' cell is empty"),
        ("image,split\na.nii,\x1b[32mtrain", "row 2: the 'split' cell has a control character"),
        ("image,ignore_value\na.nii,two", "row 2: ignore_value must be a positive integer"),
        ("image,label_names\na.nii,liver", "row 2: label_names must be a JSON object"),
    ],
)
def test_invalid_row_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        find_manifest_cases(tmp_path, content)


def test_written_manifest_yields_the_same_cases(tmp_path):
    images = (tmp_path / "a.nii", tmp_path / "b.nii")
    cases = [
        Case("=a", images, tmp_path / "l.nii", "Zürich", "test", ignore_value=3, label_names={1: 'a, "b"', 2: "Ü"}),
        Case("b", images[::-1], site="x", patient="p", extra={"tags": "0 1"}),
    ]
    write_csv(tmp_path / "cases.csv", create_manifest_table(cases, tmp_path))
    assert find_cases(tmp_path / "cases.csv") == cases
