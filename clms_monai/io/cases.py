"""The `Case` record, the assignment of case ids, and the validation of a list of cases."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from clms_monai.io.validation import format_truncated_list
from clms_monai.io.writing import decode_file_name

# Accepted spelling -> standard split name.
SPLITS = {
    **dict.fromkeys(("train", "training", "tr", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "valset"), "val"),
    **dict.fromkeys(("test", "testing", "ts", "testset"), "test"),
}


@dataclass(frozen=True)
class Case:
    """A scan to train on or to segment.

    Attributes:
        id: the unique name of the case and of its output files.
        images: one file or DICOM directory for each sequence.
        label: the reference mask.
        site: the name of the acquiring site.
        split: `train`, `val`, `test` or a custom name.
        patient: the patient's identifier. Defaults to `id`.
        series: selects the DICOM series of `images[0]`, by description, number or UID.
        extra: the other columns of the manifest.
        dicom_files: the files of `images[0]`, if discovery has already listed them.
        ignore_value: the label value of voxels that are not annotated (nnU-Net's `ignore` label).
        label_names: the name of each value in `label`, without the background and `ignore_value`.
    """

    id: str
    images: tuple[Path, ...]
    label: Path | None = None
    site: str | None = None
    split: str | None = None
    patient: str = ""
    series: str | None = None
    extra: Mapping[str, str] = field(default_factory=dict, hash=False)
    dicom_files: tuple[Path, ...] = field(default=(), repr=False)
    ignore_value: int | None = None
    label_names: Mapping[int, str] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "patient", self.patient or self.id)


class CaseCandidate(NamedTuple):
    """A case that has no id yet, and its possible `ids` in order of preference, encoded as file names."""

    case: Case
    ids: list[str]


def normalize_name(name: str) -> str:
    """Return a comparison key that ignores letter case and Unicode composition, as Windows and macOS do."""
    return unicodedata.normalize("NFC", name).casefold()


def normalize_split(text: str | None) -> str | None:
    """Return the standard name for a spelling in `SPLITS`, any other name stripped, and None for empty `text`."""
    if not text:
        return None
    name = text.strip()
    return SPLITS.get(name.casefold(), name)


def assign_case_ids(candidates: Sequence[CaseCandidate]) -> list[Case]:
    """Give each case its first candidate id that collides with no other case's, or else its last."""
    ranks = [0] * len(candidates)
    while True:
        ids = [_decode_id(candidate.ids[rank]) for candidate, rank in zip(candidates, ranks, strict=True)]
        id_counts = Counter(map(normalize_name, ids))
        has_advanced = False
        for index, case_id in enumerate(ids):
            has_next_id = ranks[index] + 1 < len(candidates[index].ids)
            if has_next_id and id_counts[normalize_name(case_id)] > 1:
                ranks[index] += 1
                has_advanced = True
        if not has_advanced:
            return [replace(candidate.case, id=case_id) for candidate, case_id in zip(candidates, ids, strict=True)]


def _decode_id(file_name: str) -> str:
    """Return the text of `file_name`, with `?` for each byte that is not UTF-8."""
    return decode_file_name(file_name).encode(errors="replace").decode()


def get_patient_key(case: Case) -> tuple[str, str | None]:
    """Return a key that is equal for the cases of one patient.

    A `patient` that defaulted to the id is local to its site, because sites often number their cases alike.
    """
    if case.patient == case.id:
        return case.patient, case.site
    return case.patient, None


def find_duplicate_ids(cases: Sequence[Case], source: Path) -> list[str]:
    """Return a message for each id that several cases of `source` share. They would write to the same file."""
    cases_by_id = defaultdict(list)
    for case in cases:
        cases_by_id[normalize_name(case.id)].append(case)
    problems = []
    for duplicates in cases_by_id.values():
        if len(duplicates) > 1:
            paths = format_truncated_list(case.images[0] for case in duplicates)
            problems.append(
                f"{source}: the case id {duplicates[0].id!r} is used {len(duplicates)} times ({paths}). "
                "Give each scan its own id; ids are case-insensitive."
            )
    return problems


def find_split_leaks(cases: Sequence[Case], source: Path) -> list[str]:
    """Return a message for each patient or scan of `source` that is in several splits, which biases test scores."""
    groups: dict[tuple[str, object], dict[str, Case]] = defaultdict(dict)
    for case in cases:
        if case.split:
            groups["patient", get_patient_key(case)][case.split] = case
            groups["scan", (case.images, case.series)][case.split] = case
    problems = []
    for (entity, _), case_by_split in groups.items():
        if len(case_by_split) > 1:
            members = [f"case {case.id} (patient {case.patient}) in {split}" for split, case in case_by_split.items()]
            problems.append(f"{source}: the same {entity} is in more than one split: {', '.join(members)}.")
    return problems
