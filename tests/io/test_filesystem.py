import pytest

from clms_monai.errors import InputError
from clms_monai.io import validation
from clms_monai.io.filesystem import list_files
from tests.io.discovery.factories import create_empty_files


def test_symbolic_link_cycle_is_visited_once(tmp_path):
    create_empty_files(tmp_path, "a/1.nii")
    (tmp_path / "a/parent").symlink_to(tmp_path)
    assert list_files(tmp_path) == [tmp_path / "a/1.nii"]


def test_file_count_above_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "MAX_FILES", 1)
    with pytest.raises(InputError, match="more than 1 files"):
        list_files(create_empty_files(tmp_path, "1.nii", "2.nii"))


def test_scans_beside_the_output_of_check_are_listed(tmp_path):
    create_empty_files(tmp_path, "a/1.png", "a/sites.csv", "a/scans.csv", "a/contact_sheet.png")
    assert list_files(tmp_path) == [tmp_path / "a/1.png"]
