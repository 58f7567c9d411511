"""What the commands that run a method share: the output lock, the tensor cache and the run directory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clms_monai.data.cache import TensorCache
from clms_monai.engine.handlers import TensorBoardHandler
from clms_monai.engine.progress import PROGRESS_FILE_NAME, ProgressFileWriter, ProgressLogger
from clms_monai.engine.running import RunSettings
from clms_monai.engine.trainer import Handler
from clms_monai.errors import InputError
from clms_monai.runtime.devices import select_device
from clms_monai.runtime.distributed import is_main_process
from clms_monai.workflows.memory_advice import translate_out_of_memory
from clms_monai.workflows.output_guard import get_run_directory, lock_model_output


@dataclass(kw_only=True)
class Runner:
    """Where and how a method runs. Of these settings, only `seed` affects the model.

    Args:
        output: the model directory to write.
        memory_mb: how much of the scans to hold in RAM. The rest is in the run directory while the run lasts.
    """

    output: Path
    seed: int = 0
    device: Any = None
    tensorboard: bool = False
    checkpoint_seconds: float = 30.0
    memory_mb: float = 128.0

    def __post_init__(self) -> None:
        self.output = Path(self.output)
        self.device = select_device(self.device)
        self.run_directory = get_run_directory(self.output)
        self.cache = TensorCache(self.run_directory, memory_mb=self.memory_mb)
        if self.tensorboard and not find_spec("tensorboard"):
            raise InputError("tensorboard=true needs TensorBoard: pip install 'clms-monai[tensorboard]'.")

    @contextmanager
    def open_output(self, memory_remedies: Sequence[str] = ()) -> Iterator[None]:
        """Lock the output directory, which must be empty or hold a model, and open the tensor cache.

        Args:
            memory_remedies: what an out-of-memory error advises; see `translate_out_of_memory`.
        """
        with lock_model_output(self.output), self.cache, translate_out_of_memory(self.device, memory_remedies):
            try:
                yield
            finally:
                if is_main_process():
                    (self.run_directory / PROGRESS_FILE_NAME).unlink(missing_ok=True)

    def create_settings(self, run_fingerprint: str) -> RunSettings:
        """Return the settings of a run that resumes from the checkpoint of `run_fingerprint`, if there is one."""
        handlers: list[Handler] = [ProgressLogger()]
        if is_main_process():
            handlers.append(ProgressFileWriter(self.run_directory / PROGRESS_FILE_NAME))
            if self.tensorboard:
                handlers.append(TensorBoardHandler(self.run_directory / "tensorboard"))
        return RunSettings(
            device=self.device,
            seed=self.seed,
            cache=self.cache,
            checkpoint_path=self.run_directory / f"checkpoint-{run_fingerprint}.pt",
            checkpoint_seconds=self.checkpoint_seconds,
            handlers=handlers,
            distributed=True,
        )

    def delete_checkpoints(self, run_fingerprint: str) -> None:
        """Delete the checkpoints whose fingerprints start with `run_fingerprint`."""
        if is_main_process():
            for path in self.run_directory.glob(f"checkpoint-{run_fingerprint}*.pt"):
                path.unlink()
