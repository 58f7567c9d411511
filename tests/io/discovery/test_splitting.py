from collections import Counter
from pathlib import Path

import pytest

from clms_monai.io import Case
from clms_monai.io.discovery.splitting import assign_splits


def create_case(case_id, *, is_labelled=True, **attributes):
    return Case(case_id, (Path(f"{case_id}.nii"),), Path("label.nii") if is_labelled else None, **attributes)


def test_unlabelled_cases_get_no_split():
    cases = [create_case(name, is_labelled=False) for name in "abc"]
    assert assign_splits(cases, 0.2, 0) == cases


@pytest.mark.parametrize(("patient_split", "expected"), [("test", "test"), ("train", None)])
def test_unlabelled_case_is_held_out_with_its_patient(patient_split, expected):
    cases = [create_case("a", patient="p", split=patient_split), create_case("b", patient="p", is_labelled=False)]
    assert assign_splits(cases, 0.2, 0)[1].split == expected


@pytest.mark.parametrize(("test_fraction", "expected_count"), [(0, 0), (0.01, 1), (0.2, 2), (0.99, 9)])
def test_test_count_follows_the_fraction(test_fraction, expected_count):
    cases = assign_splits([create_case(str(index)) for index in range(10)], test_fraction, 0)
    assert sum(case.split == "test" for case in cases) == expected_count


@pytest.mark.parametrize("seed", range(5))
def test_each_site_is_split_by_patient(seed):
    cases = [create_case(str(index), patient=f"p{index // 2}", site=str(index // 10)) for index in range(20)]
    test_cases = [case for case in assign_splits(cases, 0.2, seed) if case.split == "test"]
    assert Counter(case.site for case in test_cases) == {"0": 2, "1": 2}
    assert len({case.patient for case in test_cases}) == 2
