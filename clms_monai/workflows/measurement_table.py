"""`measurements.csv` of a prediction directory, and the per-case records from which it is generated."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

import pandas as pd

from clms_monai.errors import InputError
from clms_monai.evaluation.measurements import ClassMeasurement
from clms_monai.io import Case, to_file_name, write_csv, write_json
from clms_monai.io.json_files import read_json
from clms_monai.io.table_merge import merge_table, read_edited_table
from clms_monai.io.writing import TEMPORARY_PREFIX, format_csv

MEASUREMENT_TABLE_NAME = "measurements.csv"
RECORD_DIRECTORY_NAME = ".measurements"

_KEY_COLUMNS = ("case", "class")
_VOLUME_EXTENT_COLUMNS = ("extent_lr_mm", "extent_ap_mm", "extent_si_mm")
_IMAGE_EXTENT_COLUMNS = ("width_mm", "height_mm")
_COLUMNS = (
    *_KEY_COLUMNS,
    "volume_ml",
    *_VOLUME_EXTENT_COLUMNS,
    "area_mm2",
    *_IMAGE_EXTENT_COLUMNS,
    "voxel_count",
    "component_count",
    "mean_intensity",
    "mask",
)
_CHANNEL_COLUMN_PATTERN = re.compile(r"mean_intensity_\d+")
# Manifest columns that configure the reader. A series selector may be a DICOM UID.
_READER_COLUMN_PATTERN = re.compile(r"channels|fill_nan|series_\d+")
# In a PACS export, `Case.patient` is a hash of the DICOM patient id, which is short enough to reverse.
_HASHED_PATIENT_PATTERN = re.compile(r"patient-[0-9a-f]{8}")
_SIGNIFICANT_DIGITS = 7  # the precision of a NIfTI header

type MaskSource = Literal["predicted", "corrected", "unreadable"]


class CaseRecord(TypedDict):
    """What the table holds about one case.

    Attributes:
        fingerprint: identifies the scan and the mask file that were measured.
        classes: the measured cells of each class, in the model's order.
        manifest: the case's cells in the manifest.
    """

    case: str
    mask: MaskSource
    fingerprint: str
    classes: list[dict[str, Any]]
    manifest: dict[str, str]


class MeasurementTable:
    """Stores each case in its own file, so that runs resume and processes need not communicate.

    Raises:
        InputError: if `directory` holds a `measurements.csv` that this class did not write, or cannot update.
    """

    def __init__(self, directory: Path, class_names: Sequence[str]) -> None:
        self.path = directory / MEASUREMENT_TABLE_NAME
        self.class_names = class_names
        self._record_directory = directory / RECORD_DIRECTORY_NAME
        # The table as it was last generated. It marks `path` as owned, and identifies the user's edits.
        self._generated_path = self._record_directory / "generated.csv"
        if self.path.exists():
            if not self._generated_path.exists() or not self.path.is_file():
                raise InputError(
                    f"{self.path}: was not written by this command, and is never overwritten. "
                    "Rename it, or choose another output directory."
                )
            read_edited_table(self.path, *_KEY_COLUMNS)

    def read_record(self, case_id: str) -> CaseRecord | None:
        path = self._get_record_path(case_id)
        return read_json(path) if path.exists() else None

    def write_record(self, record: CaseRecord) -> None:
        if record != self.read_record(record["case"]):
            write_json(self._get_record_path(record["case"]), record)

    def write(self, records: Collection[CaseRecord]) -> None:
        """Update `measurements.csv` to `records`, and preserve the user's edits. An unchanged table is not written."""
        if not records:
            return
        for temporary_path in self._record_directory.glob(f"{TEMPORARY_PREFIX}*"):  # left by a killed run
            temporary_path.unlink()
        table = self._create_table(records)
        if not self._generated_path.exists():
            write_csv(self._generated_path, table[:0])
        if self.path.exists() and self._generated_path.read_bytes() == format_csv(table).encode():
            return
        previous_table = pd.read_csv(self._generated_path, dtype=str, keep_default_na=False)
        header = read_edited_table(self.path, *_KEY_COLUMNS).header if self.path.exists() else []
        # A column that is no longer generated must be cleared, or it would be preserved as if the user had added it.
        cleared_columns = [column for column in previous_table if column in header and column not in table]
        merge_table(self.path, table.reindex(columns=[*table, *cleared_columns]), previous_table, *_KEY_COLUMNS)
        write_csv(self._generated_path, table)

    def _get_record_path(self, case_id: str) -> Path:
        return self._record_directory / f"{to_file_name(case_id)}.json"

    def _create_table(self, records: Collection[CaseRecord]) -> pd.DataFrame:
        rows = []
        for record in sorted(records, key=lambda record: record["case"]):
            for name, cells in zip(self.class_names, record["classes"], strict=True):
                rows.append(
                    {"case": record["case"], "class": name, **cells, "mask": record["mask"], **record["manifest"]}
                )
        columns = dict.fromkeys(column for row in rows for column in row) | {"volume_ml": None}
        # `patient` defaults to the case id.
        if all(row.get("patient", row["case"]) == row["case"] for row in rows):
            columns.pop("patient", None)
        return pd.DataFrame(rows, columns=sorted(columns, key=_get_column_rank), dtype=object)


def create_class_cells(measurement: ClassMeasurement, spatial_dims: int) -> dict[str, Any]:
    """Return the cells of one class by column name. None is an empty cell."""
    if spatial_dims == 3:
        values = {"volume_ml": measurement.volume_ml}
        extent_columns: Sequence[str] = _VOLUME_EXTENT_COLUMNS
    else:
        values = {"area_mm2": measurement.area_mm2}
        extent_columns = _IMAGE_EXTENT_COLUMNS
    values |= dict.fromkeys([*extent_columns, "mean_intensity"])
    if measurement.extents_mm is not None:
        values.update(zip(extent_columns, measurement.extents_mm, strict=True))
    for number, mean in enumerate(measurement.mean_intensities, start=1):
        values["mean_intensity" if number == 1 else f"mean_intensity_{number}"] = mean
    cells = {column: _round_value(value) for column, value in values.items()}
    return cells | {"voxel_count": measurement.voxel_count, "component_count": measurement.component_count}


def get_manifest_cells(case: Case) -> dict[str, str]:
    """Return the cells that describe `case` in its manifest, without its paths and series selectors."""
    cells = {"site": case.site, "split": case.split}
    if not (case.dicom_files and _HASHED_PATIENT_PATTERN.fullmatch(case.patient)):
        cells["patient"] = case.patient
    for column, cell in case.extra.items():
        if _READER_COLUMN_PATTERN.fullmatch(column):
            continue
        while column in _COLUMNS or column in cells or _CHANNEL_COLUMN_PATTERN.fullmatch(column):
            column = f"manifest_{column}"
        cells[column] = cell
    return {column: cell for column, cell in cells.items() if cell}


def _round_value(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.{_SIGNIFICANT_DIGITS}g}")


def _get_column_rank(column: str) -> int:
    """Return a sort key: the order of `_COLUMNS`, with further channels after the first and the manifest's last."""
    if _CHANNEL_COLUMN_PATTERN.fullmatch(column):
        return _COLUMNS.index("mean_intensity")
    return _COLUMNS.index(column) if column in _COLUMNS else len(_COLUMNS)
