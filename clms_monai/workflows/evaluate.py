"""`clms evaluate`: score directories of masks against their labels."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from clms_monai.errors import InputError
from clms_monai.evaluation.diagnoses import Diagnoses, build_diagnosed_cases_table
from clms_monai.evaluation.metrics import VolumeMetrics
from clms_monai.evaluation.predictions import Predictions, open_predictions
from clms_monai.evaluation.results import Results
from clms_monai.evaluation.study import Study
from clms_monai.io import Case, find_cases
from clms_monai.redaction import get_logger
from clms_monai.reporting.diagnosis_tables import build_diagnosis_tables, create_diagnosis_findings
from clms_monai.reporting.evaluation_files import find_changed_settings, write_tables
from clms_monai.reporting.summary import create_findings
from clms_monai.reporting.tables import Table, build_tables
from clms_monai.runtime.devices import select_device
from clms_monai.workflows.memory_advice import translate_out_of_memory
from clms_monai.workflows.output_guard import ADVICE, stage_files, validate_output_directory

logger = get_logger(__name__)

PLANES = ("axial", "coronal", "sagittal")


def _parse_names(names: str | Sequence[str] | None) -> list[str]:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    return list(names or ())


class Evaluation:
    """Scores predictions against labels, and writes tables, figures and a report.

    Args:
        predictions: a directory of masks named after their cases, or several. The first is the baseline.
        data: a manifest or directory with scans and labels; `site`, `split` and `series` choose from it.
        output: the directory to write to. A file that differs from the one to be written is never replaced.
        classes: names of the values 1, 2, 3… Default: those of the predictions' model, else the labels' values.
        label_map: merges or renumbers the labels' values. Default: the one that the model was trained with.
        prediction_map: the same for masks from other tools.
        names: the model name of each directory of predictions. Default: the directory's name.
        metrics: computes the metrics of a case.
        device: the device on which metrics are computed. Default: a CUDA GPU if there is one.
        report: also write `report.html` and `figures/`, for which a few scans are read.
        plane: the slice plane of a volume whose plane of acquisition is unknown.
        all_pairs: test every pair of models, not only each against the first.
        seed: the seed of the bootstrap.
    """

    def __init__(
        self,
        *,
        predictions: str | Path | Sequence[str | Path],
        data: str | Path,
        output: str | Path,
        site: str | None = None,
        split: str | None = None,
        series: str | None = None,
        classes: str | Sequence[str] | None = None,
        label_map: Mapping | str | None = None,
        prediction_map: Mapping | str | None = None,
        names: str | Sequence[str] | None = None,
        metrics: VolumeMetrics | None = None,
        device: str | torch.device | None = None,
        report: bool = True,
        plane: str = "axial",
        all_pairs: bool = False,
        seed: int = 0,
    ) -> None:
        if plane not in PLANES:
            raise InputError(f"plane: {plane!r} is unknown. Choose from {', '.join(PLANES)}.")
        if isinstance(predictions, str) and not Path(predictions).expanduser().exists():
            predictions = _parse_names(predictions)
        directories = [predictions] if isinstance(predictions, str | Path) else predictions
        self.prediction_directories = [Path(directory).expanduser() for directory in directories]
        self.data = data
        self.output = Path(output).expanduser()
        self.selection: dict[str, Any] = {"site": site, "split": split, "series": series}
        self.classes = _parse_names(classes)
        self.names = _parse_names(names)
        self.label_map = label_map
        self.prediction_map = prediction_map
        self.metrics = metrics or VolumeMetrics()
        self.device = select_device(device)
        self.report = report
        self.plane = plane
        self.all_pairs = all_pairs
        self.seed = seed

    def run(self) -> pd.DataFrame:
        """Write the results, and return the cases table: a row per case, model and class.

        Where no case has a label and some have a diagnosis, it has a row per such case and model.
        """
        validate_output_directory(self.output)
        with translate_out_of_memory(self.device):
            return self._evaluate()

    def _evaluate(self) -> pd.DataFrame:
        cases = find_cases(self.data, **self.selection)
        models = open_predictions(self.prediction_directories, self.names, cases)
        self._log_selection(cases, models)
        diagnosed_cases = build_diagnosed_cases_table(cases, models, self.data)
        diagnoses = Diagnoses(diagnosed_cases, all_pairs=self.all_pairs) if len(diagnosed_cases) else None
        # Images with a diagnosis often have no vessel label.
        unlabelled_ids = set(diagnosed_cases.get("case", ())) - {case.id for case in cases if case.label}
        if unlabelled_ids:
            logger.info("%d images have no label, so only their diagnosis is scored.", len(unlabelled_ids))
        study = self._create_study([case for case in cases if case.id not in unlabelled_ids], models)
        settings = self._describe_settings(cases, models, study)
        # Fail before scoring where possible. `stage_files` compares the files themselves.
        if changed_keys := find_changed_settings(self.output, settings):
            raise InputError(f"{self.output}: holds results for other {' and '.join(changed_keys)}. {ADVICE}")
        results = self._score_study(study) if study else None
        frames: dict[str, pd.DataFrame] = {}
        tables: dict[str, Table] = {}
        all_findings = []
        if diagnoses:
            frames |= diagnoses.get_dataframes()
            tables |= build_diagnosis_tables(diagnoses)
            all_findings += create_diagnosis_findings(diagnoses)
        if results:
            frames |= results.get_dataframes()
            tables |= build_tables(results)
            all_findings += create_findings(results)
        with stage_files(self.output) as staging_directory:
            write_tables(staging_directory, frames, tables.values(), settings)
            if self.report:
                from clms_monai.reporting.evaluation_report import write_report  # Matplotlib is slow to import

                masks = (results, study, self.metrics) if results and study else None
                write_report(staging_directory, tables, all_findings, diagnoses, masks)
        for finding in all_findings:
            logger.info("%s", f"{finding.headline} {finding.detail}".strip())
        logger.info("Results: %s", self.output / ("report.html" if self.report else "tables.md"))
        return results.cases if results else diagnosed_cases

    def _log_selection(self, cases: Sequence[Case], models: Sequence[Predictions]) -> None:
        logger.info("Using %d cases for evaluation.", len(cases))
        case_ids = {case.id for case in cases}
        for model in models:
            if excluded_count := len(model.record.get("cases", {}).keys() - case_ids):
                logger.info(
                    "Leaving out %d predictions of %s whose cases were not selected.", excluded_count, model.name
                )

    def _create_study(self, cases: Sequence[Case], models: Sequence[Predictions]) -> Study | None:
        maps = {"label_map": self.label_map, "prediction_map": self.prediction_map}
        return Study(cases, models, classes=self.classes, plane=self.plane, **maps) if cases else None

    def _score_study(self, study: Study) -> Results:
        stages = {model.name: model.record.get("sites") or [] for model in study.models}
        return Results(study.score_cases(self.metrics, self.device), stages, seed=self.seed, all_pairs=self.all_pairs)

    def _describe_settings(
        self, cases: Sequence[Case], models: Sequence[Predictions], study: Study | None
    ) -> dict[str, Any]:
        return {
            "models": [model.name for model in models],
            "cases": [case.id for case in cases],
            **{key: getattr(study, key, None) for key in ("classes", "label_map", "prediction_map")},
            "metrics": dataclasses.asdict(self.metrics),
            "plane": self.plane,
            "all_pairs": self.all_pairs,
            "seed": self.seed,
        }
