"""A spreadsheet or delimited text file as rows of text, keyed by standard column names."""

import csv
import io
import json
import re
from collections import Counter
from pathlib import Path

from clms_monai.errors import InputError
from clms_monai.io.validation import format_truncated_list, translate_decoder_errors, validate_manifest_size
from clms_monai.io.writing import unescape_formula

_COLUMN_ALIASES = {
    "image": ("image_1", "images", "image_path", "image_file", "img", "scan", "path", "file", "filename", "file_name"),
    "label": ("labels", "label_path", "label_file", "mask", "masks", "mask_path", "mask_file", "segmentation", "seg"),
    "case": ("case_id", "caseid", "id"),
    "patient": ("patient_id", "patientid", "subject", "subject_id"),
    "site": ("center", "centre", "hospital", "institution"),
    "split": ("subset", "partition"),
    "series": ("series_uid", "seriesinstanceuid", "series_instance_uid"),
    "tags": ("tag",),
}
_DELIMITERS = ",;\t|"
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_MAX_HEADER_ROW = 50


class NotAManifestError(InputError):
    """The table has no image column."""


def read_table(path: Path) -> dict[int, dict[str, str]]:
    """Return the non-empty cells of each row below the header, by one-based row number and standard column name."""
    with translate_decoder_errors(path, "a manifest"):
        if path.suffix.lower() in _WORKBOOK_SUFFIXES:
            from clms_monai.io.discovery.workbook import read_sheets

            sheets = read_sheets(path)
        else:
            sheets = {"": _read_delimited_rows(path)}

    header_indices = {}
    for title, rows in sheets.items():
        header_index = _find_header_index(rows)
        if header_index is not None:
            header_indices[title] = header_index
    if not header_indices:
        first_row = next((row for rows in sheets.values() for row in rows if any(row)), [])
        cells = format_truncated_list(filter(None, first_row)) or "empty"
        raise NotAManifestError(f"{path}: has no 'image' column. Its first row is: {cells}.")
    return _parse_rows(path, *_select_sheet(path, sheets, header_indices))


def read_manifest_text(path: Path) -> str:
    """Return the text of `path`, which must be UTF-8, UTF-16 or UTF-32.

    The bytes of a legacy code page do not identify it, so such a file is refused.
    """
    validate_manifest_size(path, path.stat().st_size)
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line_number}: is not Unicode text. Save the file as UTF-8 "
            '(in Excel, as "CSV UTF-8" or .xlsx).'
        ) from error


def _read_delimited_rows(path: Path) -> list[list[str]]:
    """Return the rows of `path`, split at the delimiter that yields the most standard column names."""
    lines = io.StringIO(read_manifest_text(path), newline="").readlines()

    def score_delimiter(delimiter: str) -> int:
        rows = csv.reader(lines[:_MAX_HEADER_ROW], delimiter=delimiter, skipinitialspace=True)
        return max(map(_count_standard_columns, rows), default=0)

    return list(csv.reader(lines, delimiter=max(_DELIMITERS, key=score_delimiter), skipinitialspace=True))


def _find_header_index(rows: list[list[str]]) -> int | None:
    """Return the index of the header row, or None if no row has an image column."""
    indices = [index for index, row in enumerate(rows[:_MAX_HEADER_ROW]) if "image" in _standardize_columns(row)]
    # A title such as "Images" also has an image column, but fewer standard columns than the header.
    return max(indices, key=lambda index: _count_standard_columns(rows[index]), default=None)


def _select_sheet(
    path: Path, sheets: dict[str, list[list[str]]], header_indices: dict[str, int]
) -> tuple[list[list[str]], int]:
    """Return the rows and header index of the one sheet that lists cases."""
    # A sheet of notes can contain the word "image", but has no rows that fill this column.
    titles = [title for title, index in header_indices.items() if _has_image_cells(sheets[title], index)]
    titles = titles or list(header_indices)[:1]
    if len(titles) > 1:
        raise InputError(
            f"{path}: several sheets have an 'image' column: {format_truncated_list(titles)}. "
            "Put all cases on one sheet, or hide the others."
        )
    return sheets[titles[0]], header_indices[titles[0]]


def _has_image_cells(rows: list[list[str]], header_index: int) -> bool:
    column_index = _standardize_columns(rows[header_index]).index("image")
    return any(column_index < len(row) and row[column_index] for row in rows[header_index + 1 :])


def _parse_rows(path: Path, rows: list[list[str]], header_index: int) -> dict[int, dict[str, str]]:
    header = rows[header_index]
    _validate_header(path, header)
    columns = _standardize_columns(header)
    records = {}
    for row_number, row in enumerate(rows[header_index + 1 :], start=header_index + 2):
        # Fixed-width exports pad their cells with NUL characters.
        cells = [unescape_formula(cell.rstrip("\0").strip()) for cell in row]
        if any(cells[len(columns) :]):
            raise InputError(f"{path}, row {row_number}: has more cells than the header. Quote text that has commas.")
        if any(cells) and row != header:  # concatenated files repeat their header
            records[row_number] = {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell}
    return records


def _validate_header(path: Path, header: list[str]) -> None:
    for name, count in Counter(_standardize_columns(header)).items():
        if count > 1 and (name in _COLUMN_ALIASES or name.startswith("image_")):
            raise InputError(f"{path}: has {count} columns named {name!r}.")
    names = [_normalize_column_name(cell) for cell in header]
    label_columns = [name for name in names if name in _COLUMN_ALIASES["label"]]
    if "label" not in names and len(label_columns) > 1:
        raise InputError(
            f"{path}: several columns may hold the labels: {', '.join(label_columns)}. Rename one to 'label'."
        )


def _count_standard_columns(row: list[str]) -> int:
    return len(_COLUMN_ALIASES.keys() & _standardize_columns(row))


def _standardize_columns(row: list[str]) -> list[str]:
    """Return the normalized names in `row`. If a standard name is absent, its first alias is renamed to it."""
    names = [_normalize_column_name(cell) for cell in row]
    for standard_name, aliases in _COLUMN_ALIASES.items():
        present_names = [name for name in (standard_name, *aliases) if name in names]
        if present_names:
            names = [standard_name if name == present_names[0] else name for name in names]
    return names


def _normalize_column_name(cell: str) -> str:
    """Return `cell` in snake case: `Case ID` becomes `case_id`, and `Image2` becomes `image_2`."""
    name = re.sub(r"\W+", "_", cell.casefold()).strip("_")
    return re.sub(r"^(image|series)(\d+)$", r"\1_\2", name)
