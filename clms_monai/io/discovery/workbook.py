"""The sheets of an Excel workbook as rows of text."""

import io
import zipfile
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils import range_boundaries

from clms_monai.io.validation import validate_manifest_size


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Return the rows of each visible sheet, by title. A merged cell's value fills its range."""
    with zipfile.ZipFile(path) as archive:
        validate_manifest_size(path, sum(member.file_size for member in archive.infolist()))
    workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    return {sheet.title: _read_rows(sheet) for sheet in workbook.worksheets if sheet.sheet_state == "visible"}


def _read_rows(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # some programs record a wrong extent
    rows = []
    for cells in sheet.iter_rows():
        row = [_format_cell(cell) for cell in cells]
        while row and not row[-1]:
            row.pop()
        rows.append(row)
    column_count = max(map(len, rows), default=0)
    for row in rows:
        if row:
            row += [""] * (column_count - len(row))
    for cell_range in _read_merged_ranges(sheet):
        _fill_merged_range(rows, cell_range)
    return rows


def _read_merged_ranges(sheet: Any) -> list[str]:
    """Return the merged ranges of `sheet`, such as `A2:A5`.

    openpyxl omits them in read-only mode, and otherwise allocates every cell of a merged row or column.
    """
    cell_ranges = []
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                cell_ranges.append(element.attrib["ref"])
            element.clear()
    return cell_ranges


def _fill_merged_range(rows: list[list[str]], cell_range: str) -> None:
    """Copy the top-left value of `cell_range` to its other cells. Empty rows stay empty."""
    first_column, first_row, last_column, last_row = range_boundaries(cell_range)
    columns = slice(first_column - 1, last_column)
    range_rows = rows[first_row - 1 : last_row]
    if not range_rows or not range_rows[0][columns]:
        return
    value = range_rows[0][columns.start]
    for row in range_rows:
        row[columns] = [value] * len(row[columns])


def _format_cell(cell: Any) -> str:
    """Return the text that Excel displays: the number 7 in the format `000` is the id `007`."""
    if cell.value is None:
        return ""
    if isinstance(cell.value, int | float) and float(cell.value).is_integer():
        min_digit_count = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return str(int(cell.value)).zfill(min_digit_count)
    return str(cell.value)
