"""Handlers that select candidates, save checkpoints and write TensorBoard curves."""

import time
from pathlib import Path

from clms_monai.engine.trainer import Handler, Trainer, get_loss_terms
from clms_monai.errors import InputError
from clms_monai.io.tensors import load_tensors, save_tensors
from clms_monai.redaction import get_logger
from clms_monai.runtime.distributed import gather_objects, is_main_process
from clms_monai.selection.selector import CandidateSelector

logger = get_logger(__name__)


class SelectionHandler(Handler):
    """Passes each candidate that the stages offer to `selector`, and stops the run when `selector.should_stop`."""

    def __init__(self, selector: CandidateSelector) -> None:
        self.selector = selector

    def on_step(self, trainer: Trainer) -> None:
        stage, index = trainer.last_step
        if stage.offers_candidate(index):
            trainer.validate_finite()  # a diverged model must not become a candidate
            self.selector.add_candidate(trainer.method.result(), trainer.step)
            trainer.should_stop = self.selector.should_stop


class CheckpointHandler(Handler):
    """Resumes a run from `path` if that exists, and saves it there every `interval_seconds`.

    If saving takes more than a second, the interval grows in proportion.
    """

    def __init__(self, path: Path, *, selector: CandidateSelector | None, interval_seconds: float) -> None:
        self.path = path
        self.selector = selector
        self.interval_seconds = interval_seconds
        self.next_save_time = time.monotonic() + interval_seconds

    def on_start(self, trainer: Trainer) -> None:
        if self.path.exists():
            state = load_tensors(self.path, "Delete it to start this run again from its first step.")
            trainer.load_state_dict(state["trainer"])
            if self.selector is not None:
                self.selector.load_state_dict(state["selector"])
            logger.info("Resuming from step %d.", trainer.step)
        if len(set(gather_objects((self.path.name, trainer.step)))) > 1:
            raise InputError(
                f"{self.path.parent}: the processes' data or checkpoints differ. Use a shared file system."
            )

    def on_step(self, trainer: Trainer) -> None:
        start_time = time.monotonic()
        if start_time < self.next_save_time or trainer.should_stop or not is_main_process():
            return
        selector_state = None if self.selector is None else self.selector.state_dict()
        save_tensors({"trainer": trainer.state_dict(), "selector": selector_state}, self.path)
        end_time = time.monotonic()
        self.next_save_time = end_time + self.interval_seconds * max(1.0, end_time - start_time)


class TensorBoardHandler(Handler):
    """Writes each loss term as a TensorBoard scalar to `directory`."""

    def __init__(self, directory: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter  # an optional dependency

        self.writer = SummaryWriter(directory)

    def on_start(self, trainer: Trainer) -> None:
        self.written_count = trainer.step

    def on_step(self, trainer: Trainer) -> None:
        self._write_new_rows(trainer)

    def on_end(self, trainer: Trainer) -> None:
        self._write_new_rows(trainer)
        self.writer.close()

    def _write_new_rows(self, trainer: Trainer) -> None:
        history = trainer.get_recent_history()
        for row in history[self.written_count :]:
            for name, value in get_loss_terms(row).items():
                self.writer.add_scalar(name, value, row["step"])
        self.written_count = len(history)
        self.writer.flush()
