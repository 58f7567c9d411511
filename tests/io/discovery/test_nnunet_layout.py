"""Channel files outside nnU-Net's own directories."""

import pytest

from clms_monai.io import find_cases
from tests.io.factories import write_nifti_file


@pytest.mark.parametrize(
    ("stems", "model_channel_count", "expected"),
    [
        (["a_0000", "a_0001", "b_0000", "b_0001"], 2, {"a": 2, "b": 2}),
        (["a_0000", "a_0001"], 1, {"a_0000": 1, "a_0001": 1}),
        (["a_0000", "a_0001", "a_0002"], 2, {"a_0000": 1, "a_0001": 1, "a_0002": 1}),
        (["a_0000", "b_0000"], 2, {"a_0000": 1, "b_0000": 1}),
    ],
)
def test_numbered_volumes_are_channels_only_if_they_match_the_model(tmp_path, stems, model_channel_count, expected):
    for stem in stems:
        write_nifti_file(tmp_path / f"{stem}.nii.gz")
    cases = find_cases(tmp_path, model_channel_count=model_channel_count)
    assert {case.id: len(case.images) for case in cases} == expected
