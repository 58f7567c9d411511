"""The hash of a case changes if and only if the data that is read from it changes."""

from dataclasses import replace

import pytest

from clms_monai.comparison.content_hashes import ContentHasher
from clms_monai.io import Case


@pytest.fixture
def case(tmp_path):
    for name in ("t2", "adc", "label"):
        (tmp_path / name).write_text(name)
    return Case("a", (tmp_path / "t2", tmp_path / "adc"), label=tmp_path / "label")


def hash_case(case):
    return ContentHasher().hash_cases([case], labels=True)


def test_hash_is_independent_of_paths(case, tmp_path):
    expected = hash_case(case)
    assert hash_case(replace(case, label=case.label.rename(tmp_path / "moved"))) == expected


def test_hash_is_independent_of_the_order_of_dicom_files(case):
    assert hash_case(replace(case, dicom_files=case.images)) == hash_case(replace(case, dicom_files=case.images[::-1]))


def test_hash_depends_on_the_channel_order(case):
    assert hash_case(replace(case, images=case.images[::-1])) != hash_case(case)


@pytest.mark.parametrize(
    "changes",
    [{"ignore_value": 2}, {"label_names": {1: "gland"}}, {"extra": {"fill_nan": "0"}}, {"extra": {"series_2": "adc"}}],
)
def test_hash_depends_on_how_the_files_are_read(case, changes):
    assert hash_case(replace(case, **changes)) != hash_case(case)
