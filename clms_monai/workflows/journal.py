"""The record of a prediction directory, which lets `predict` resume and never overwrite."""

import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from clms_monai.errors import InputError
from clms_monai.evaluation.mask_directory import (
    PENDING_DIRECTORY_NAME,
    RECORD_FILE_NAME,
    list_pending_entries,
)
from clms_monai.io.json_files import read_json
from clms_monai.io.table_merge import merge_table, read_edited_table
from clms_monai.io.writing import TEMPORARY_PREFIX, to_file_name, write_json
from clms_monai.workflows.output_guard import ADVICE

REVIEW_TABLE_NAME = "review.csv"
PLUS_TABLE_NAME = "plus.csv"

Entries = dict[str, dict[str, Any]]


class PredictionJournal:
    """Records each case in its own file before the case's mask is published; `close` merges them into the record.

    Args:
        directory: the prediction directory.
        header: the model and settings. A directory with another `header["job"]` is rejected.

    Attributes:
        cases: the entry of each case, by case id.
        staging_directory: where a case's files are written and hashed before they are renamed into `directory`.
    """

    def __init__(self, directory: Path, header: dict[str, Any]) -> None:
        self.directory = directory
        self.header = header
        self.staging_directory = directory / PENDING_DIRECTORY_NAME / "staging"
        self.cases: Entries = {}
        table_paths = [directory / name for name in self._create_tables({}) if (directory / name).exists()]
        if (directory / RECORD_FILE_NAME).exists():
            record = read_json(directory / RECORD_FILE_NAME)
            if not isinstance(record, dict) or record.get("job") != header["job"]:
                raise InputError(f"{directory}: holds masks of another model or other settings. {ADVICE}")
            self.cases = record["cases"]
            for path in table_paths:
                read_edited_table(path, "case")  # reject a table that cannot be merged before any prediction
        elif table_paths:
            raise InputError(f"{table_paths[0]}: exists, and existing files are never overwritten. {ADVICE}")
        self._saved_cases = dict(self.cases)
        self._load_pending_entries()

    def record_case(self, case_id: str, entry: dict[str, Any]) -> None:
        """Store the entry of one case durably."""
        if not (self.directory / RECORD_FILE_NAME).exists():
            write_json(self.directory / RECORD_FILE_NAME, {**self.header, "cases": {}})
        write_json(self.directory / PENDING_DIRECTORY_NAME / f"{to_file_name(case_id)}.json", {case_id: entry})
        self.cases[case_id] = entry

    def close(self) -> None:
        """Update the tables, preserving the user's edits, then write the record and delete temporary files."""
        entry_paths = self._load_pending_entries()
        if self.cases != self._saved_cases:
            previous_tables = self._create_tables(self._saved_cases)
            for name, table in self._create_tables(self.cases).items():
                merge_table(self.directory / name, table, previous_tables[name], "case")
            write_json(self.directory / RECORD_FILE_NAME, {**self.header, "cases": dict(sorted(self.cases.items()))})
        for path in [*entry_paths, *self.directory.glob(f"{TEMPORARY_PREFIX}*")]:
            path.unlink(missing_ok=True)
        shutil.rmtree(self.staging_directory, ignore_errors=True)

    def _load_pending_entries(self) -> list[Path]:
        """Add the entries of an interrupted run, or of this job's other processes, and return their files."""
        entry_paths = list_pending_entries(self.directory)
        for path in entry_paths:
            self.cases |= read_json(path)
        return entry_paths

    def _create_tables(self, cases: Entries) -> dict[str, pd.DataFrame]:
        """Return the tables by file name. The review table lists the lowest quality first."""
        rows = [{"case": case_id, **entry} for case_id, entry in cases.items()]
        review = pd.DataFrame(rows, columns=["case", "quality", "state", "state_from", "foreground", "file"])
        tables = {REVIEW_TABLE_NAME: review.sort_values(["quality", "case"])}
        threshold = self.header.get("plus_threshold")
        if threshold is not None:
            scores = pd.DataFrame(rows, columns=["case", "plus", "state"]).rename(columns={"plus": "probability"})
            scores = scores.assign(plus=(scores["probability"] >= threshold).astype(int), threshold=threshold)
            tables[PLUS_TABLE_NAME] = scores[["case", "probability", "plus", "threshold", "state"]].sort_values("case")
        return tables
