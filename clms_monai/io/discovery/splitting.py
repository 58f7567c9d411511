"""Assignment of train and test splits by patient."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from clms_monai.io.cases import Case, get_patient_key
from clms_monai.io.writing import hash_text


def assign_splits(cases: Sequence[Case], test_fraction: float, seed: int) -> list[Case]:
    """Return `cases` with a split for each labelled case that has none. Existing splits are kept.

    An unlabelled case gets no split, unless its patient is held out from training.

    Args:
        cases: the cases of all sites.
        test_fraction: the fraction of each site's labelled patients without a split to assign to `test`.
        seed: determines which patients those are.
    """
    split_by_patient = {get_patient_key(case): case.split for case in cases if case.split}
    patients_by_site = defaultdict(set)
    for case in cases:
        if case.label:
            patients_by_site[case.site].add(get_patient_key(case))
    for patients in patients_by_site.values():
        unassigned = patients - split_by_patient.keys()
        shuffled = sorted(unassigned, key=lambda key: (hash_text(f"{seed} {key[0]}"), key[0]))
        test_count = _compute_test_count(len(shuffled), test_fraction)
        for index, patient in enumerate(shuffled):
            split_by_patient[patient] = "test" if index < test_count else "train"

    split_cases = []
    for case in cases:
        patient_split = split_by_patient.get(get_patient_key(case))
        if case.split or (not case.label and patient_split == "train"):
            split_cases.append(case)
        else:
            split_cases.append(replace(case, split=patient_split))
    return split_cases


def _compute_test_count(patient_count: int, test_fraction: float) -> int:
    """Return the number of test patients: at least one if `test_fraction` is positive, and never all."""
    if test_fraction == 0:
        return 0
    test_count = max(1, round(test_fraction * patient_count))
    return min(test_count, patient_count - 1)
