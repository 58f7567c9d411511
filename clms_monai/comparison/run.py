"""One run: adapt, predict and score. The result of each step is stored in the run's directory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

import clms_monai
from clms_monai.bundle.model_folder import UNFINISHED_MARKER, ModelFolder
from clms_monai.comparison.sites import Site
from clms_monai.comparison.timer import measure_duration
from clms_monai.errors import DivergedError, InputError, NotApplicableError
from clms_monai.evaluation.metrics import VolumeMetrics
from clms_monai.evaluation.predictions import open_predictions
from clms_monai.evaluation.study import Study
from clms_monai.io import Case, to_file_name, write_json
from clms_monai.reporting.evaluation_files import from_records, to_records
from clms_monai.runtime.devices import select_device
from clms_monai.runtime.hashing import compute_fingerprint

DONE = "done"
FAILED = "failed"
# The scoring steps of a run.
TARGET = "target"
SOURCE = "source"
# A "not applicable" record without this version may describe any failure of an imported model, so it is not final.
_RECORD_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """The cases on which a run's model is scored. `content_hash` identifies their scans and labels."""

    sites: Sequence[Site]
    split: str | None
    state: str | None = None
    label_map: Any = None
    content_hash: str = ""

    def get_cases(self, site: Site) -> list[Case]:
        return site.test_cases if self.split else site.cases


@dataclass(frozen=True, kw_only=True)
class Run:
    """The adaptation and scoring of one entry, at one site and with one seed.

    Attributes:
        site: None for the unadapted model's scores at the source, which all sites share.
        model: the model to start from.
        adapt_options: the options of `adapt`, or None for the unadapted model.
        equip_options: the options of `equip`, if that command must create `model` first.
        inputs: the hashes and settings that determine the adapted model.
        scorings: the cases to score, by step: `TARGET` or `SOURCE`.
        predict_options: the options of `predict` that do not affect the masks.
        is_test_only: whether the method uses annotations of the target, so that only test cases are scored.
    """

    name: str
    site: str | None
    directory: Path
    model: Path
    inputs: dict[str, Any]
    scorings: dict[str, Scoring]
    predict_options: dict[str, Any] = field(default_factory=dict)
    adapt_options: dict[str, Any] | None = None
    equip_options: dict[str, Any] | None = None
    supervision: str = "none"
    is_test_only: bool = False
    adapts_at_prediction: bool = False

    def __str__(self) -> str:
        description = f"{self.name} at {self.site or 'the source'}"
        return f"{description}, seed {self.seed}" if self.adapt_options else description

    @property
    def seed(self) -> int | None:
        return self.adapt_options["seed"] if self.adapt_options else None

    def read_record(self, step: str = "run") -> dict[str, Any]:
        """Return the record of `step`, or an empty dictionary if the step has not finished."""
        path = self.directory / f"{step}.json"
        try:
            return json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise InputError(f"{path}: is damaged ({error}). Delete {self.directory} to repeat that run.") from error

    def read_scores(self, step: str) -> pd.DataFrame:
        """Return a row per case and class. Patients and splits come from the current manifest."""
        scoring = self.scorings[step]
        cases = {(site.name, case.id): case for site in scoring.sites for case in scoring.get_cases(site)}
        scores = from_records(self.read_record(step)["cases"])
        scored_cases = [cases[key] for key in zip(scores["site"], scores["case"], strict=True)]
        return scores.assign(
            patient=[case.patient for case in scored_cases], split=[case.split for case in scored_cases]
        )

    def is_finished(self) -> bool:
        """Return whether all steps are stored.

        Raises:
            InputError: if the directory holds a model or scores that were computed from other inputs.
        """
        record = self.read_record()
        inputs = json.loads(json.dumps(self.inputs))
        if record.get("status") != DONE:
            return record.get("version") == _RECORD_VERSION and record["facts"] == inputs
        changed_names = [key for key in inputs | record["facts"] if record["facts"].get(key) != inputs.get(key)]
        content_hashes = {step: self.read_record(step).get("stamp") for step in self.scorings}
        changed_names += [
            f"{step} cases"
            for step, content_hash in content_hashes.items()
            if content_hash not in (None, self.scorings[step].content_hash)
        ]
        if changed_names:
            raise InputError(
                f"{self.directory}: holds a run that differs in its {' and '.join(changed_names)}. "
                "Choose another output, or delete that directory to repeat the run."
            )
        return all(content_hashes.values())

    def execute(self) -> None:
        """Execute the steps that are not yet stored. The caller holds the run's lock."""
        if self.is_finished():
            return
        if self.read_record().get("status") != DONE:
            result = self._adapt_model()
            write_json(self.directory / "run.json", {"version": _RECORD_VERSION, "facts": self.inputs, **result})
        if self.read_record()["status"] == DONE:
            for step, scoring in self.scorings.items():
                if not self.read_record(step):
                    write_json(self.directory / f"{step}.json", self._score_model(step, scoring))
        for timer_path in self.directory.glob(".clock-*"):
            timer_path.unlink()

    def _adapt_model(self) -> dict[str, Any]:
        if self.adapt_options is None:
            return {"status": DONE, "outcome": "", "seconds": 0.0}
        output = self.directory / "model"
        options = self.adapt_options
        try:
            self._equip_model()
            seconds = measure_duration(
                lambda: clms_monai.adapt(model=self.model, output=output, report=False, **options),
                self.directory / ".clock-adapt",
                compute_fingerprint(self.inputs),
            )
        except DivergedError as error:
            return {"status": "diverged", "outcome": str(error), "seconds": None}
        except NotApplicableError as error:
            if error.__cause__ is not None:
                raise  # an error caused by another exception is a failure, which the next command retries
            return {"status": "not applicable", "outcome": str(error), "seconds": None}
        return {"status": DONE, "outcome": ModelFolder(output).sites[-1]["outcome"], "seconds": seconds}

    def _equip_model(self) -> None:
        if self.equip_options is not None:
            self.model.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.model.parent / ".lock"):
                if not ModelFolder.is_model_directory(self.model) or (self.model / UNFINISHED_MARKER).exists():
                    clms_monai.equip(output=self.model, **self.equip_options)

    def _score_model(self, step: str, scoring: Scoring) -> dict[str, Any]:
        model = self.directory / "model" if self.adapt_options else self.model
        masks_root = self.directory / f"{step}_masks"
        mask_directories = {site.name: masks_root / to_file_name(site.name) for site in scoring.sites}
        options = {"model": model, "split": scoring.split, "state": scoring.state, "report": False}
        options |= self.predict_options

        def predict_sites() -> None:
            for site in scoring.sites:
                clms_monai.predict(data=site.data, site=site.name, output=mask_directories[site.name], **options)

        seconds = measure_duration(predict_sites, self.directory / f".clock-{step}", scoring.content_hash)
        records = []
        for site in scoring.sites:
            cases = scoring.get_cases(site)
            predictions = open_predictions([mask_directories[site.name]], [self.name], cases)
            study = Study(
                cases, predictions, classes=None, label_map=scoring.label_map, prediction_map=None, plane="axial"
            )
            records += to_records(study.score_cases(VolumeMetrics(), select_device(self.predict_options.get("device"))))
        return {"stamp": scoring.content_hash, "seconds": seconds, "cases": records}
