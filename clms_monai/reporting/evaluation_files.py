"""The table files of an evaluation."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from clms_monai.evaluation.columns import IDENTIFIER_COLUMNS
from clms_monai.io import write_csv, write_json
from clms_monai.reporting.markup import format_latex_tables, format_markdown_tables
from clms_monai.reporting.tables import Table


def find_changed_settings(output_directory: Path, settings: Mapping[str, Any]) -> list[str]:
    """Return the keys of `settings` that differ from those of the results in `output_directory`, if it has any."""
    try:
        stored_settings = json.loads((output_directory / "results.json").read_bytes())["settings"]
        return [key for key, value in json.loads(json.dumps(settings)).items() if stored_settings[key] != value]
    except OSError, ValueError, LookupError, TypeError:
        return []


def to_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Return rows for JSON. Infinity becomes a string, because null denotes an undefined value."""
    return frame.replace({math.inf: "inf", -math.inf: "-inf"}).to_dict("records")


def from_records(records: list[dict[str, Any]]) -> pd.DataFrame:
    """Return the cases table that `to_records` serialised."""
    cases = pd.DataFrame(records)
    return cases.astype({name: float for name in cases if name not in IDENTIFIER_COLUMNS})


def write_tables(
    directory: Path, frames: Mapping[str, pd.DataFrame], tables: Collection[Table], settings: Mapping[str, Any]
) -> None:
    """Write one CSV file per frame, `results.json`, and `tables` as Markdown and LaTeX."""
    for name, frame in frames.items():
        write_csv(directory / f"{name}.csv", frame)
    records = {name: to_records(frame) for name, frame in frames.items()}
    write_json(directory / "results.json", {"settings": settings, **records})
    for name, render in (("tables.md", format_markdown_tables), ("tables.tex", format_latex_tables)):
        (directory / name).write_text(render(tables), encoding="utf-8", newline="\n")
