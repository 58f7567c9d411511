"""The model that is served, and the numbered models that the server has adapted."""

from pathlib import Path

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.runtime.hashing import compute_fingerprint
from clms_monai.server.loaded_model import LoadedModel
from clms_monai.workflows.output_guard import get_run_directory


class ModelStore:
    """Each initial model and site has one directory of numbered adapted models. The highest number is served.

    Attributes:
        initial_path: the model that every adaptation starts from.
        pending_path: the output of a running adaptation, which is never served.
        current: the model that is served.
    """

    def __init__(self, initial: ModelFolder, *, run_directory: Path, site: str | None, device: str | None) -> None:
        self.initial_path = initial.path
        self.device = device
        self.directory = run_directory / "models" / compute_fingerprint([initial.digest, site])[:8]
        self.pending_path = self.directory / "pending"
        version = self._find_latest_version()
        self.current = LoadedModel(self.directory / str(version) if version else initial.path, device)

    def promote_pending_model(self) -> str:
        """Number and serve the model at `pending_path` if it loads, and return the outcome in its record."""
        path = self.pending_path.rename(self.directory / str(self._find_latest_version() + 1))
        try:
            outcome = ModelFolder(path).sites[-1]["outcome"]
            self.current = LoadedModel(path, self.device)
        except BaseException:
            path.rename(self.pending_path)
            raise
        pending_run_directory = get_run_directory(self.pending_path)
        if pending_run_directory.is_dir() and not get_run_directory(path).exists():
            pending_run_directory.rename(get_run_directory(path))
        return outcome

    def _find_latest_version(self) -> int:
        return max((int(path.name) for path in self.directory.glob("*") if path.name.isdecimal()), default=0)
