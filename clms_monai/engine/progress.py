"""Reporting the progress and the estimated remaining time of a run."""

import json
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import torch
from tqdm import tqdm

from clms_monai.engine.trainer import Handler, Trainer, get_loss_terms
from clms_monai.redaction import get_logger

logger = get_logger(__name__)

PROGRESS_FILE_NAME = "progress.jsonl"
LONG_RUN_SECONDS = 3 * 3600
_LOG_INTERVAL_SECONDS = 15.0
_FILE_INTERVAL_SECONDS = 1.0


def create_case_reporter(case_count: int, interval_seconds: float = _LOG_INTERVAL_SECONDS) -> Callable[[int], None]:
    """Return a function to call with the number of finished cases. It logs one line every `interval_seconds`."""
    start_time = monotonic()
    report_time = start_time

    def report_progress(finished_count: int) -> None:
        nonlocal report_time
        if monotonic() - report_time > interval_seconds:
            report_time = monotonic()
            remaining_seconds = (report_time - start_time) / finished_count * (case_count - finished_count)
            logger.info(
                "case %d of %d, about %s left", finished_count, case_count, tqdm.format_interval(remaining_seconds)
            )

    return report_progress


def warn_of_long_run(seconds: float, device: torch.device) -> None:
    logger.warning(
        "This run will take roughly %.1f hours on %s. A model of the compact preset takes minutes to train and to "
        "adapt; a GPU or fewer steps also help.",
        seconds / 3600,
        device,
    )


class _Progress(NamedTuple):
    time: float
    position: float  # in steps


class ProgressLogger(Handler):
    """Logs one line every `interval_seconds`, and warns once if the run will take many hours."""

    def __init__(self, *, interval_seconds: float = _LOG_INTERVAL_SECONDS) -> None:
        self.interval_seconds = interval_seconds
        self.has_warned = False
        self._start: _Progress | None = None

    def on_start(self, trainer: Trainer) -> None:
        self.report_time = monotonic()
        self._start = None
        logger.info("Up to %d steps on %s.", len(trainer.schedule), trainer.device)

    def on_chunk(self, trainer: Trainer, step_fraction: float) -> None:
        # Chunks are timed, because on a CPU a single full-size step can take minutes. The first one is not: it
        # includes one-off costs, such as labelling all scans.
        self._start = self._start or _Progress(monotonic(), trainer.step + step_fraction)
        if self.has_warned or monotonic() - self._start.time < self.interval_seconds:
            return
        remaining_seconds = self._estimate_remaining_seconds(trainer, step_fraction)
        if remaining_seconds is not None and remaining_seconds > LONG_RUN_SECONDS:
            self.has_warned = True
            warn_of_long_run(remaining_seconds, trainer.device)

    def on_step(self, trainer: Trainer) -> None:
        stage = trainer.last_step.stage
        step_count = len(trainer.schedule)
        if not stage.updates:
            self._start = None  # its duration does not predict that of a training step
        if monotonic() - self.report_time < self.interval_seconds and trainer.step < step_count:
            return
        self.report_time = monotonic()
        if not stage.updates:
            logger.info("step %d of %d, %s", trainer.step, step_count, stage.name)
            return
        loss = sum(get_loss_terms(trainer.read_history()[-1]).values())
        seconds = self._estimate_remaining_seconds(trainer)
        estimate = "" if seconds is None else f", about {tqdm.format_interval(seconds)} left"
        logger.info("step %d of %d, loss %.3f%s", trainer.step, step_count, loss, estimate)

    def _estimate_remaining_seconds(self, trainer: Trainer, step_fraction: float = 0.0) -> float | None:
        """Return None until a chunk has been timed."""
        position = trainer.step + step_fraction
        if self._start is None or position <= self._start.position:
            return None
        return (monotonic() - self._start.time) / (position - self._start.position) * (len(trainer.schedule) - position)


class ProgressFileWriter(Handler):
    """Appends the `step`, `total_steps` and `stage` to `path` as JSON lines, once a second and after the last step."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.write_time = -_FILE_INTERVAL_SECONDS

    def on_step(self, trainer: Trainer) -> None:
        is_last_step = trainer.should_stop or trainer.step == len(trainer.schedule)
        if monotonic() - self.write_time < _FILE_INTERVAL_SECONDS and not is_last_step:
            return
        self.write_time = monotonic()
        event = {"step": trainer.step, "total_steps": len(trainer.schedule), "stage": trainer.last_step.stage.name}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")
