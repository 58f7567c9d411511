"""A judge that also logs each candidate's true Dice, which has no effect on its selection."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clms_monai import Judge, SegmentationModel
from clms_monai.io import find_cases, write_json
from clms_monai.selection.selector import CandidateSelector
from clms_monai.selection.validators import DiceValidator, Scores, StabilityValidator
from clms_monai.workflows.scan_loading import ScanLoader

_MAX_CASE_COUNT = 75


class DiceLog:
    """The Dice of a run's candidates, on the network's grid.

    Attributes:
        rows: the `step`, the `dice` in percent and the elapsed CPU `seconds` of each candidate.
        logging_seconds: the CPU time of this class itself, which `seconds` excludes.
    """

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []
        self.logging_seconds = 0.0

    def start(self, initial_model: SegmentationModel, manifest_path: str) -> None:
        """Load evenly spaced cases of the labelled manifest, and log `initial_model` as step 0."""
        self._start_time = time.process_time()
        cases = find_cases(manifest_path)
        stride = math.ceil(len(cases) / _MAX_CASE_COUNT)
        self._validator = DiceValidator(ScanLoader(initial_model).load_labelled(cases[::stride]))
        self.logging_seconds += time.process_time() - self._start_time
        self.add_candidate(initial_model, 0)

    def add_candidate(self, model: SegmentationModel, step: int) -> None:
        start_time = time.process_time()
        dice = 100 * self._validator.score(model)["score"]
        self.rows.append({"step": step, "dice": dice, "seconds": start_time - self._start_time - self.logging_seconds})
        self.logging_seconds += time.process_time() - start_time


class DiceLoggingSelector(CandidateSelector):
    def __init__(self, validator: StabilityValidator, dice_log: DiceLog, **options: Any) -> None:
        super().__init__(validator, **options)
        self.dice_log = dice_log

    def add_candidate(self, model: SegmentationModel, step: int) -> None:
        super().add_candidate(model, step)
        self.dice_log.add_candidate(model, step)


@dataclass(frozen=True, kw_only=True)
class DiceLoggingJudge(Judge):
    """A `Judge` for one run. It scores candidates on the labels of `manifest_path`, and writes JSON to `log_path`."""

    manifest_path: str
    log_path: str
    dice_log: DiceLog = field(default_factory=DiceLog, init=False)

    def create_selector(self, validator: StabilityValidator) -> CandidateSelector:
        self.dice_log.start(validator.initial_model, self.manifest_path)
        return DiceLoggingSelector(
            validator, self.dice_log, early_stopping_count=self.patience, candidate_penalty=self.cost
        )

    def get_rejection_reason(self, unadapted: Scores, candidate: Scores) -> str | None:
        """This is the last call of a run, so it writes the log."""
        reason = super().get_rejection_reason(unadapted, candidate)
        log = {
            "rows": self.dice_log.rows,
            "selected_step": 0 if reason else candidate["step"],
            "logging_seconds": self.dice_log.logging_seconds,
        }
        write_json(Path(self.log_path), log)
        return reason
