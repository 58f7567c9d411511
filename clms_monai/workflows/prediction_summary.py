"""The outputs of `predict` that describe its masks: `measurements.csv` and `report.html`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from monai.data import MetaTensor
from torch import Tensor

from clms_monai.errors import InputError
from clms_monai.evaluation.mask_directory import MaskDirectory
from clms_monai.evaluation.measurements import measure_classes
from clms_monai.io import Case, read_label
from clms_monai.io.writing import hash_file
from clms_monai.redaction import get_logger
from clms_monai.reporting.prediction_report import REPORT_SIGNATURE, write_prediction_report
from clms_monai.reporting.prediction_tables import CaseSummary
from clms_monai.reporting.viewer_selection import ViewerSelection
from clms_monai.runtime.distributed import gather_objects, is_main_process
from clms_monai.runtime.hashing import compute_fingerprint
from clms_monai.workflows.measurement_table import (
    CaseRecord,
    MaskSource,
    MeasurementTable,
    create_class_cells,
    get_manifest_cells,
)
from clms_monai.workflows.output_guard import validate_replaceable_file

logger = get_logger(__name__)

REPORT_FILE_NAME = "report.html"

# The report shows the first of these columns that has a value.
_SIZE_UNITS = (("volume_ml", "ml"), ("area_mm2", "mm²"), ("voxel_count", "voxels"))

type Entry = Mapping[str, Any]


class PredictionSummary:
    """Measures and renders each case while its scan is in memory, and writes both files at the end of a run.

    Both describe the masks that the directory holds. As in `evaluate`, a correction supersedes the prediction.

    Args:
        masks: the prediction directory, as it was before this run.
        header: the header of its `PredictionJournal`.
        cases: the cases of this run, in all processes.
        report: whether to write `report.html`.

    Raises:
        InputError: if a file would be overwritten that `predict` did not write.
    """

    def __init__(self, masks: MaskDirectory, header: Entry, cases: Sequence[Case], *, report: bool) -> None:
        self._masks = masks
        self._header = header
        self._class_names: list[str] = header["classes"]
        self._table = MeasurementTable(masks.path, self._class_names)
        self._report_path = masks.path / REPORT_FILE_NAME
        self._viewers = None
        if report:
            validate_replaceable_file(self._report_path, REPORT_SIGNATURE.encode())
            self._viewers = ViewerSelection(len(masks.entries.keys() | {case.id for case in cases}))
            if self._report_path.exists():
                summaries = _summarise_cases(self._read_records(masks.entries), masks.entries)
                self._viewers.load_page(self._report_path, summaries)

    def add_case(self, case: Case, image: MetaTensor, entry: Entry, mask: Tensor | None = None) -> None:
        """Describe a case whose mask is in the directory.

        Args:
            case: the case.
            image: its scan as it was read, (C, *spatial).
            entry: its entry in the journal.
            mask: the predicted class values, (*spatial), if this run predicted them. A mask file that existed before
                this run takes precedence.
        """
        if mask is None or self._masks.find_files(case.id):
            self._add_existing_mask(case, image, entry)
            return
        labels = mask.cpu().byte().numpy()
        if class_values := self._header.get("class_values"):
            class_indices = np.zeros(256, np.uint8)
            class_indices[class_values] = range(1, len(class_values) + 1)
            labels = class_indices[labels]
        fingerprint = compute_fingerprint([entry["scan"], entry["mask_hash"]])
        record = _create_record(case, "predicted", fingerprint, self._measure_labels(labels, image))
        self._table.write_record(record)
        if self._viewers is not None:
            self._viewers.add_case(_summarise_case(case.id, entry, record), image, lambda: labels)

    def write(self, entries: Mapping[str, Entry], failed_ids: Collection[str]) -> None:
        """Write both files. Every process must call this.

        Args:
            entries: the journal's entries by case id. The main process must have those of all processes.
            failed_ids: the cases that failed in this run.
        """
        selections = [] if self._viewers is None else gather_objects(self._viewers)
        if not is_main_process():
            return
        records = self._read_records(entries)
        if not records:
            return
        self._table.write(records.values())
        logger.info("Measurements: %s", self._table.path)
        if self._viewers is None:
            return
        summaries = _summarise_cases(records, entries)
        write_prediction_report(
            self._report_path,
            summaries,
            self._viewers.merge(selections, summaries),
            class_names=self._class_names,
            site_names=self._header["sites"],
            failed_ids=sorted(set(failed_ids) - entries.keys()),
        )
        logger.info("Report, which shows patients' images: %s", self._report_path)

    def _add_existing_mask(self, case: Case, image: MetaTensor, entry: Entry) -> None:
        previous_record = self._table.read_record(case.id)
        read_labels = cache(lambda path: self._read_labels(path, image))
        try:
            edited_path = self._masks.find_edited_file(case.id)
            path = edited_path or self._masks.find_files(case.id)[0]
            fingerprint = compute_fingerprint([entry["scan"], hash_file(path)])
            if previous_record and previous_record["fingerprint"] == fingerprint:
                class_cells = previous_record["classes"]
            else:
                class_cells = self._measure_labels(read_labels(path), image)
        except InputError as error:
            self._add_unreadable_mask(case, previous_record, error)
            return
        record = _create_record(case, "corrected" if edited_path else "predicted", fingerprint, class_cells)
        self._table.write_record(record)
        if self._viewers is not None:
            self._viewers.add_case(_summarise_case(case.id, entry, record), image, lambda: read_labels(path))

    def _add_unreadable_mask(self, case: Case, previous_record: CaseRecord | None, error: InputError) -> None:
        """Measurements of the prediction remain true of it. Those of an earlier correction are obsolete."""
        if previous_record and previous_record["mask"] == "predicted":
            record = _create_record(case, "predicted", previous_record["fingerprint"], previous_record["classes"])
            outcome = "Its rows still describe the predicted mask."
        else:
            record = _create_record(case, "unreadable", "", [{} for _ in self._class_names])
            outcome = "Its rows are empty."
        self._table.write_record(record)
        logger.warning("The edited mask of case %s cannot be measured. %s %s", case.id, outcome, error)

    def _read_labels(self, path: Path, image: MetaTensor) -> np.ndarray:
        """Return the class indices of a mask file, (*spatial). Ignored voxels become background."""
        label = read_label(path, like=image, classes=self._class_names, class_values=self._header.get("class_values"))
        labels = label.as_tensor()[0].numpy()
        labels[labels > len(self._class_names)] = 0
        return labels

    def _measure_labels(self, labels: np.ndarray, image: MetaTensor) -> list[dict[str, Any]]:
        measurements = measure_classes(labels, image, len(self._class_names))
        return [create_class_cells(measurement, labels.ndim) for measurement in measurements]

    def _read_records(self, case_ids: Collection[str]) -> dict[str, CaseRecord]:
        return {case_id: record for case_id in case_ids if (record := self._table.read_record(case_id))}


def _create_record(case: Case, source: MaskSource, fingerprint: str, class_cells: list[dict[str, Any]]) -> CaseRecord:
    return CaseRecord(
        case=case.id, mask=source, fingerprint=fingerprint, classes=class_cells, manifest=get_manifest_cells(case)
    )


def _summarise_cases(records: Mapping[str, CaseRecord], entries: Mapping[str, Entry]) -> list[CaseSummary]:
    return [_summarise_case(case_id, entry, records.get(case_id)) for case_id, entry in entries.items()]


def _summarise_case(case_id: str, entry: Entry, record: CaseRecord | None) -> CaseSummary:
    summary = CaseSummary(case_id=case_id, quality=entry["quality"], plus_probability=entry.get("plus"))
    if record is None or record["mask"] == "unreadable":
        return summary
    column, unit = next((column, unit) for column, unit in _SIZE_UNITS if record["classes"][0].get(column) is not None)
    if column == "voxel_count" and "area_mm2" in record["classes"][0]:
        unit = "pixels"
    return replace(
        summary,
        is_corrected=record["mask"] == "corrected",
        fingerprint=record["fingerprint"],
        sizes=tuple(cells[column] for cells in record["classes"]),
        unit=unit,
        component_counts=tuple(cells["component_count"] for cells in record["classes"]),
    )
