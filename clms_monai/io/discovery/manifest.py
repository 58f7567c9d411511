"""Conversion between cases and the rows of a manifest."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from pathlib import Path

import pandas as pd

from clms_monai.errors import InputError
from clms_monai.io.cases import SPLITS, Case, normalize_name, normalize_split
from clms_monai.io.discovery.listed_paths import assign_listed_case_ids, resolve_listed_path
from clms_monai.io.discovery.tables import read_table
from clms_monai.io.validation import raise_problems
from clms_monai.io.writing import decode_file_name

# How R, Excel and people write an empty cell.
MISSING_VALUES = ("na", "n/a", "#n/a", "nan", "none", "null", "-")

_NULLABLE_COLUMNS = ("label", "split", "patient", "series", "ignore_value", "label_names")
_STANDARD_COLUMNS = ("case", "site", *_NULLABLE_COLUMNS)
_IMAGE_COLUMN_PATTERN = re.compile(r"image(?:_(\d+))?")
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0e-\x1f]")
_UNDECODABLE_BYTE_PATTERN = re.compile("[\udc80-\udcff]")
_MIN_MISSPELLING_SIMILARITY = 0.75


def read_manifest(path: Path) -> list[Case]:
    """Return one case for each row of the CSV or Excel file `path`."""
    rows = read_table(path)
    if not rows:
        raise InputError(f"{path}: has a header and no cases.")
    image_columns = _find_image_columns(rows.values())
    site_spellings: dict[str, str] = {}
    cases = []
    problems = []
    for row_number, row in rows.items():
        if "site" in row:
            row["site"] = site_spellings.setdefault(normalize_name(row["site"]), row["site"])
        try:
            cases.append(_parse_row(row, image_columns, path.parent))
        except InputError as error:
            problems.append(f"{path}, row {row_number}: {error}")
    raise_problems(problems)
    return assign_listed_case_ids(cases)


def create_manifest_table(cases: Sequence[Case], directory: Path) -> pd.DataFrame:
    """Return the manifest of `cases`, with paths relative to `directory` and without empty columns."""
    directory = directory.resolve()
    rows = []
    for case in cases:
        row = {"case": case.id, "site": case.site, "split": case.split, "patient": case.patient}
        for number, image in enumerate(case.images, start=1):
            row["image" if number == 1 else f"image_{number}"] = _format_relative_path(image, directory)
        row["label"] = _format_relative_path(case.label, directory) if case.label else None
        row["series"] = case.series
        row["ignore_value"] = None if case.ignore_value is None else str(case.ignore_value)
        row["label_names"] = json.dumps(dict(case.label_names), ensure_ascii=False) if case.label_names else None
        rows.append(row | dict(case.extra))
    return pd.DataFrame(rows).dropna(axis="columns", how="all")


def _format_relative_path(path: Path, directory: Path) -> str:
    relative_path = os.path.relpath(path.parent.resolve() / path.name, directory)
    text = decode_file_name(Path(relative_path).as_posix())
    if _UNDECODABLE_BYTE_PATTERN.search(text):
        raise InputError(f"{text!r}: cannot be listed in a manifest, because the path is not UTF-8. Rename it.")
    return text


def _find_image_columns(rows: Iterable[dict[str, str]]) -> list[str]:
    """Return the names of the image columns that any row fills, in channel order."""
    number_by_column = {}
    for column in {column for row in rows for column in row}:
        if match := _IMAGE_COLUMN_PATTERN.fullmatch(column):
            number_by_column[column] = int(match[1] or 0)
    return sorted(number_by_column, key=number_by_column.__getitem__) or ["image"]


def _parse_row(row: dict[str, str], image_columns: Sequence[str], directory: Path) -> Case:
    for column in image_columns:
        if column not in row:
            raise InputError(f"the {column!r} cell is empty.")
    cells = dict(row)
    for column in _NULLABLE_COLUMNS:
        if cells.get(column, "").casefold() in MISSING_VALUES:
            del cells[column]
    known_columns = {*_STANDARD_COLUMNS, *image_columns}
    for column, cell in cells.items():
        if column in known_columns and _CONTROL_CHARACTER_PATTERN.search(cell):
            raise InputError(f"the {column!r} cell has a control character: {cell!r}.")
    return Case(
        id=cells.get("case", ""),
        images=tuple(resolve_listed_path(cells[column], directory) for column in image_columns),
        label=resolve_listed_path(cells["label"], directory) if "label" in cells else None,
        site=cells.get("site"),
        split=_parse_split(cells.get("split")),
        patient=cells.get("patient", ""),
        series=cells.get("series"),
        extra={column: cell for column, cell in cells.items() if column not in known_columns},
        ignore_value=_parse_ignore_value(cells.get("ignore_value")),
        label_names=_parse_label_names(cells.get("label_names")),
    )


def _parse_split(cell: str | None) -> str | None:
    """Return the split's name. A misspelling is an error, because it would exclude the case from its split."""
    split = normalize_split(cell)
    if split is None or split in SPLITS:
        return split
    name = split.casefold()
    for spelling, standard_name in SPLITS.items():
        if _is_misspelling(name, spelling):
            raise InputError(f"the split {split!r} is not train, val or test. Did you mean {standard_name!r}?")
    return split


def _is_misspelling(name: str, spelling: str) -> bool:
    """Return whether `name` differs from `spelling` by about one letter. `test2` and `pretrain` are custom names."""
    if not name.isalpha() or name[0] != spelling[0] or abs(len(name) - len(spelling)) > 1:
        return False
    return SequenceMatcher(a=name, b=spelling).ratio() >= _MIN_MISSPELLING_SIMILARITY


def _parse_ignore_value(cell: str | None) -> int | None:
    if cell is None:
        return None
    digits = cell.removesuffix(".0")  # pandas writes an integer column that has empty cells as floats
    if not digits.isdecimal() or int(digits) == 0:
        raise InputError(f"ignore_value must be a positive integer, not {cell!r}.")
    return int(digits)


def _parse_label_names(cell: str | None) -> dict[int, str] | None:
    if cell is None:
        return None
    try:
        return {int(value): str(name) for value, name in json.loads(cell).items()}
    except (ValueError, AttributeError) as error:
        raise InputError(f'label_names must be a JSON object such as {{"1": "liver"}}, not {cell!r}.') from error
