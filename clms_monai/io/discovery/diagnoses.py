"""The manifest's `plus` column, which holds the diagnosis of Plus disease."""

from collections.abc import Sequence

from clms_monai.io.cases import Case
from clms_monai.io.discovery.manifest import MISSING_VALUES
from clms_monai.io.validation import raise_problems

_DIAGNOSIS_BY_TEXT = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "plus"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n", "no plus", "non plus", "normal"), False),
}


def read_diagnoses(cases: Sequence[Case], source: object) -> dict[str, bool]:
    """Return whether each case shows Plus disease, by id, for the `cases` of `source` that have a diagnosis."""
    diagnoses = {}
    problems = []
    for case in cases:
        cell = case.extra.get("plus")
        if cell is None or cell.casefold() in MISSING_VALUES:
            continue
        text = cell.casefold().replace("-", " ").replace("_", " ")
        if text in _DIAGNOSIS_BY_TEXT:
            diagnoses[case.id] = _DIAGNOSIS_BY_TEXT[text]
        else:
            problems.append(f"{source}, case {case.id}: plus must be 1, 0 or empty, not {cell!r}.")
    raise_problems(problems)
    return diagnoses
