import pandas as pd
import pytest

from clms_monai.errors import InputError
from clms_monai.io.table_merge import merge_table

PREVIOUS_TABLE = pd.DataFrame({"case": ["007"], "quality": [0.5]})
TABLE = pd.DataFrame({"case": ["=b", "007"], "quality": [0.25, 0.5]})


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        (b"case,quality\n007,0.5\n", b"case,quality\n'=b,0.25\n007,0.5\n"),
        (b'note,case,quality\n"a, b",007,0.5\n', b'note,case,quality\n,\'=b,0.25\n"a, b",007,0.5\n'),
        (b"case,quality\n007,good\n", b"case,quality\n'=b,0.25\n007,good\n"),
        (b"case,quality\n007,0.5,ok\nmean,1\n", b"case,quality,\n'=b,0.25,\n007,0.5,ok\nmean,1,\n"),
        (b"case;quality;note\r\n7;0,5;pr\xfcfen\r\n", b"case;quality;note\n'=b;0.25;\n007;0,5;pr\xfcfen\n"),
        (b"\xef\xbb\xbfcase,note\n007,=1+1\n", b"\xef\xbb\xbfcase,note,quality\n'=b,,0.25\n007,=1+1,0.5\n"),
    ],
    ids=["unedited", "column", "cell", "row and unnamed column", "spreadsheet dialect", "BOM and deleted column"],
)
def test_edits_are_preserved_when_a_row_is_added(tmp_path, edited, expected):
    path = tmp_path / "review.csv"
    path.write_bytes(edited)
    merge_table(path, TABLE, PREVIOUS_TABLE, "case")
    assert path.read_bytes() == expected


def test_recomputed_cell_is_replaced(tmp_path):
    path = tmp_path / "review.csv"
    path.write_bytes(b"case,quality,note\n007,0.5,ok\n")
    merge_table(path, PREVIOUS_TABLE.assign(quality=0.75), PREVIOUS_TABLE, "case")
    assert path.read_bytes() == b"case,quality,note\n007,0.75,ok\n"


def test_table_without_key_column_is_rejected(tmp_path):
    path = tmp_path / "review.csv"
    path.write_bytes(b"patient,note\n007,ok\n")
    with pytest.raises(InputError, match="no column 'case'"):
        merge_table(path, TABLE, PREVIOUS_TABLE, "case")
