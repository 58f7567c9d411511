"""The cases of a prediction report, their order of review, and the report's tables."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from clms_monai.reporting.tables import Table

MAX_CLASS_COLUMNS = 8
_SIZE_NAMES = {"ml": "Volume", "mm²": "Area", "voxels": "Size", "pixels": "Size"}

type ReviewRank = tuple[bool, bool, float, str]


@dataclass(frozen=True, kw_only=True)
class CaseSummary:
    """What is known of one mask without a label.

    Attributes:
        quality: the score of the predicted mask; None if it was not rated.
        fingerprint: identifies the scan and the mask that were measured.
        sizes: the size of each class in `unit`; empty if the mask was not measured.
        unit: `ml`, `mm²`, `voxels` or `pixels`.
        component_counts: for each class.
    """

    case_id: str
    quality: float | None
    plus_probability: float | None = None
    is_corrected: bool = False
    fingerprint: str = ""
    sizes: tuple[float, ...] = ()
    unit: str = ""
    component_counts: tuple[int, ...] = ()

    @property
    def is_empty(self) -> bool:
        return bool(self.sizes) and not any(self.sizes)

    @property
    def review_rank(self) -> ReviewRank:
        """A sort key: empty masks, then the others by increasing quality, then corrected masks."""
        return self.is_corrected, not self.is_empty, self.quality or 0.0, self.case_id


def format_size(size: float, unit: str) -> str:
    """Format a count as an integer, and a physical size with one decimal or at least two significant digits."""
    if unit in ("voxels", "pixels") or size == 0:
        return f"{size:.0f}"
    return f"{size:.{max(1, 1 - math.floor(math.log10(size)))}f}"


def build_case_table(cases: Sequence[CaseSummary], class_names: Sequence[str]) -> Table:
    """Return one row for each of `cases`, which are in the order of review."""
    columns = {"Rank": [str(rank) for rank in range(1, len(cases) + 1)], "Case": [case.case_id for case in cases]}
    if any(case.quality is not None for case in cases):
        columns["Quality"] = ["–" if case.is_corrected else _format_score(case.quality) for case in cases]
    if any(case.plus_probability is not None for case in cases):
        columns["Plus disease\nprobability"] = [_format_score(case.plus_probability) for case in cases]
    has_class_columns = len(class_names) <= MAX_CLASS_COLUMNS
    for unit in _list_units(cases):
        sizes = [case.sizes if case.unit == unit else () for case in cases]
        if has_class_columns:
            for index, name in enumerate(class_names):
                columns[f"{name}\n{unit}"] = [format_size(row[index], unit) if row else "–" for row in sizes]
        else:
            columns[f"All classes\n{unit}"] = [format_size(sum(row), unit) if row else "–" for row in sizes]
    notes = [_format_notes(case, class_names) for case in cases]
    if any(notes):
        columns["Notes"] = notes
    note = "" if has_class_columns else f"measurements.csv has each of the {len(class_names)} classes."
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Table("Cases", list(columns), rows, key_column_count=2, note=note, has_notes_column=any(notes))


def build_size_table(cases: Sequence[CaseSummary], class_names: Sequence[str]) -> Table:
    """Return the median and range of each class's size, over the masks that contain the class."""
    rows = []
    units = _list_units(cases)
    for unit in units:
        unit_cases = [case for case in cases if case.unit == unit]
        for index, name in enumerate(class_names):
            sizes = [case.sizes[index] for case in unit_cases if case.sizes[index]]
            cells = ["–"] * 3
            if sizes:
                cells = [format_size(size, unit) for size in (statistics.median(sizes), min(sizes), max(sizes))]
            rows.append([name, unit, f"{len(sizes)} of {len(unit_cases)}", *cells])
    size_name = _SIZE_NAMES[units[0]] if len(units) == 1 else "Size"
    header = ["Class", "Unit", "Masks that contain it", "Median", "Smallest", "Largest"]
    note = "Over the masks that contain the class."
    if len(class_names) > 1:
        note += " Each voxel counts for one class, so a class's size excludes any other class that lies inside it."
    if {"voxels", "pixels"} & set(units):
        note += " A scan whose header has no spacing has no physical size, so its voxels or pixels are counted."
    return Table(f"{size_name} of each class", header, rows, key_column_count=2, note=note)


def _list_units(cases: Sequence[CaseSummary]) -> list[str]:
    units = {case.unit for case in cases}
    return [unit for unit in _SIZE_NAMES if unit in units]


def _format_score(score: float | None) -> str:
    return "–" if score is None else f"{score:.3f}"


def _format_notes(case: CaseSummary, class_names: Sequence[str]) -> str:
    if not case.sizes:
        return "not measured"
    notes = ["corrected"] if case.is_corrected else []
    if case.is_empty:
        return "; ".join([*notes, "empty mask"])
    absent_names = [name for name, size in zip(class_names, case.sizes, strict=True) if not size]
    split_counts = {name: count for name, count in zip(class_names, case.component_counts, strict=True) if count > 1}
    if len(absent_names) > 2:
        notes.append(f"{len(absent_names)} classes absent")
    else:
        notes += [f"no {name}" for name in absent_names]
    if len(split_counts) > 2:
        notes.append(f"{len(split_counts)} classes in several parts")
    else:
        notes += [f"{name} in {count} parts" for name, count in split_counts.items()]
    return "; ".join(notes)
