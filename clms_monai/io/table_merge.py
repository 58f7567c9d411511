"""Updating a generated CSV table that a user may have edited."""

import codecs
import csv
import io
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from clms_monai.errors import InputError
from clms_monai.io.writing import atomic_path, format_csv, write_csv

_DELIMITERS = ",;\t"


@dataclass(frozen=True)
class EditedTable:
    """A CSV file as text cells, with the dialect in which it was saved."""

    header: list[str]
    rows: list[list[str]]
    delimiter: str
    encoding: str


def read_edited_table(path: Path, *key_columns: str) -> EditedTable:
    """Read `path` losslessly: bytes that are not UTF-8 become surrogates, and are written back unchanged."""
    content = path.read_bytes()
    encoding = "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
    text = content.decode(encoding, errors="surrogateescape")
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        header = next(reader, [])
        if set(key_columns) <= set(header):
            return EditedTable(header, [row for row in reader if row], delimiter, encoding)
    names = " or no column ".join(map(repr, key_columns))
    raise InputError(
        f"{path}: has no column {names} in its first row, so its edits cannot be preserved. "
        "Restore that column and save the file as UTF-8 CSV, or rename the file."
    )


def merge_table(path: Path, table: pd.DataFrame, previous_table: pd.DataFrame, *key_columns: str) -> None:
    """Write `table` to `path`, and preserve the columns, rows and cells that a user added or changed there.

    Args:
        path: the CSV file. It need not exist.
        table: the generated table, whose row order is used. Rows that a user added follow it.
        previous_table: the generated table that was last written. Only cells that differ from it are replaced.
        key_columns: the columns that together identify a row.
    """
    if not path.exists():
        write_csv(path, table)
        return
    edited = read_edited_table(path, *key_columns)
    header = list(edited.header)
    # Cells beyond the header are an unnamed column.
    header += [""] * (max(map(len, edited.rows), default=0) - len(header))
    header += [column for column in table.columns if column not in header]
    generated_rows = _index_rows(table, key_columns)
    previous_rows = _index_rows(previous_table, key_columns)
    keys_by_number = {_strip_leading_zeros(key): key for key in previous_rows}
    edited_rows = defaultdict(list)
    for row in edited.rows:
        padded_row = row + [""] * (len(header) - len(row))
        key = tuple(padded_row[header.index(column)] for column in key_columns)
        if key not in previous_rows:
            key = keys_by_number.get(_strip_leading_zeros(key), key)
        edited_rows[key].append(padded_row)

    merged_rows = []
    for key, cells in generated_rows.items():
        previous_cells = previous_rows.get(key, {}) if key in edited_rows else {}
        for row in edited_rows.pop(key, [[""] * len(header)]):
            for column, cell in cells.items():
                is_generated = column in key_columns or column not in edited.header
                if is_generated or cell != previous_cells.get(column, ""):
                    row[header.index(column)] = cell
            merged_rows.append(row)
    merged_rows += [row for rows in edited_rows.values() for row in rows]
    with (
        atomic_path(path) as temporary_path,
        temporary_path.open("w", encoding=edited.encoding, errors="surrogateescape", newline="") as file,
    ):
        csv.writer(file, delimiter=edited.delimiter, lineterminator="\n").writerows([header, *merged_rows])


def _strip_leading_zeros(key: tuple[str, ...]) -> tuple[str, ...]:
    """Return `key` as a spreadsheet saves it: 007 becomes 7."""
    return tuple((cell.lstrip("0") or "0") if cell.isdecimal() else cell for cell in key)


def _index_rows(table: pd.DataFrame, key_columns: tuple[str, ...]) -> dict[tuple[str, ...], dict[str, str]]:
    """Return the cells of each row as `write_csv` formats them, by key."""
    if table.empty:
        return {}
    rows = csv.DictReader(io.StringIO(format_csv(table), newline=""))
    return {tuple(row[column] for column in key_columns): row for row in rows}
