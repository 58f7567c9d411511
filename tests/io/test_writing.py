import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from clms_monai.io import atomic_path, to_file_name, write_csv, write_json
from tests.io.factories import limit_file_size


@pytest.mark.parametrize("name", ["007", "Case 01", "1.2.840", "a-b_c", "Zürich", "病例1", "=1+1"])
def test_portable_ids_are_unchanged(name):
    assert to_file_name(name) == name


def test_other_ids_give_distinct_names_inside_the_directory():
    ids = [
        "../x",
        "/etc/x",
        "..",
        ".",
        "",
        "a/b",
        "a\\b",
        "a_b",
        "C:x",
        "a\n",
        "a\0",
        "NUL",
        "a.",
        "é" * 300,
        "é" * 301,
    ]
    names = [to_file_name(case_id) for case_id in ids]
    assert len(set(names)) == len(ids)
    for name in names:
        assert Path(name).name == name
        assert name.isprintable()
        assert not name.startswith(".")
        assert len(name.encode()) < 200


def test_failed_write_leaves_only_the_previous_file(tmp_path):
    target = tmp_path / "a.nii.gz"
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(target) as temporary_path:
        assert temporary_path.name.endswith(".nii.gz")
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), target.read_text()) == (["a.nii.gz"], "old")


def test_json_is_strict(tmp_path):
    write_json(tmp_path / "new/a.json", {"id": "=1", "x": [np.float32("nan"), np.arange(2)], "path": Path("a")})
    assert json.loads((tmp_path / "new/a.json").read_text()) == {"id": "=1", "x": [None, [0, 1]], "path": "a"}


def test_atomic_write_gives_the_default_permissions(tmp_path):
    write_json(tmp_path / "new/a.json", {})
    (tmp_path / "plain").touch()
    assert (tmp_path / "new/a.json").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_csv_escapes_only_formulas(tmp_path):
    write_csv(tmp_path / "a.csv", pd.DataFrame({"case": ["=1+1", "@a", "-a", "-1", "007"], "value": -1}))
    assert (tmp_path / "a.csv").read_text().split() == ["case,value", "'=1+1,-1", "'@a,-1", "'-a,-1", "-1,-1", "007,-1"]


def test_short_write_is_detected_when_the_writer_ignores_the_error(tmp_path):
    with (
        pytest.raises(OSError, match="File too large") as error_info,
        limit_file_size(10_000),
        atomic_path(tmp_path / "mask.nrrd") as temporary_path,
        contextlib.suppress(OSError),
    ):
        temporary_path.write_bytes(bytes(50_000))
    assert error_info.value.filename == str(tmp_path / "mask.nrrd")
    assert os.listdir(tmp_path) == []


def test_short_write_probe_leaves_the_content_unchanged(tmp_path):
    with atomic_path(tmp_path / "file") as temporary_path:
        temporary_path.write_bytes(b"content")
    assert (tmp_path / "file").read_bytes() == b"content"


def test_file_names_are_utf8_under_an_ascii_locale(monkeypatch):
    monkeypatch.setattr(os, "fsdecode", lambda name: name.decode("ascii", "surrogateescape"))
    escaped_id = "Zürich".encode().decode("ascii", "surrogateescape")
    assert to_file_name("Zürich") == to_file_name(escaped_id) == escaped_id


def test_json_preserves_ids_from_undecodable_file_names(tmp_path):
    case_id = b"Z\xfcrich".decode(errors="surrogateescape")
    write_json(tmp_path / "a.json", [case_id, "病例"])
    assert json.loads((tmp_path / "a.json").read_text(encoding="utf-8")) == [case_id, "病例"]
