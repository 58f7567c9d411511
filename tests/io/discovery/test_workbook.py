import openpyxl
import pytest

from clms_monai.errors import InputError
from clms_monai.io import find_cases
from tests.io.discovery.factories import MANIFEST_TEXT, find_manifest_cases


@pytest.fixture
def workbook():
    return openpyxl.Workbook()


def append_rows(sheet, text):
    for line in text.splitlines():
        sheet.append([cell or None for cell in line.split(",")])
    return sheet


def find_workbook_cases(directory, workbook):
    workbook.save(directory / "cases.xlsx")
    return find_cases(directory / "cases.xlsx")


def test_table_is_found_below_a_title_on_a_later_sheet(tmp_path, workbook):
    append_rows(workbook.active, "Notes\nImages")
    append_rows(workbook.create_sheet(), f"My study\n\n{MANIFEST_TEXT}")
    assert find_workbook_cases(tmp_path, workbook) == find_manifest_cases(tmp_path, MANIFEST_TEXT)


def test_numbers_are_read_as_displayed(tmp_path, workbook):
    sheet = append_rows(workbook.active, "case,image\n,a.nii\n,b.nii")
    sheet["A2"] = 7
    sheet["A2"].number_format = "000"
    sheet["A3"] = 7.0
    assert [case.id for case in find_workbook_cases(tmp_path, workbook)] == ["007", "7"]


def test_merged_cells_fill_their_range(tmp_path, workbook):
    sheet = append_rows(workbook.active, "Study\nsite,patient,image\nx,p,a.nii\n,,b.nii\n,q,c.nii\ny,,d.nii")
    for cell_range in ("A1:XFD1", "A3:A5", "B3:B4", "A6:A9"):
        sheet.merge_cells(cell_range)
    cases = find_workbook_cases(tmp_path, workbook)
    assert [(case.site, case.patient) for case in cases] == [("x", "p"), ("x", "p"), ("x", "q"), ("y", "d")]


def test_cases_on_several_sheets_are_refused(tmp_path, workbook):
    append_rows(workbook.create_sheet("Basel"), "case,image\na,a.nii")
    append_rows(workbook.create_sheet("Bern"), "image\nb.nii")
    with pytest.raises(InputError, match="several sheets have an 'image' column: Basel, Bern"):
        find_workbook_cases(tmp_path, workbook)


def test_hidden_sheet_is_ignored(tmp_path, workbook):
    append_rows(workbook.active, "image\na.nii")
    append_rows(workbook.create_sheet(), "image\nb.nii").sheet_state = "hidden"
    assert [case.id for case in find_workbook_cases(tmp_path, workbook)] == ["a"]
