"""Background adaptation: `clms adapt` in a subprocess, so that it does not block inference."""

import json
import shutil
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from clms_monai.redaction import get_logger, redact_text
from clms_monai.server.model_store import ModelStore
from clms_monai.server.studies import Studies, write_unlabelled_manifest
from clms_monai.workflows.output_guard import get_run_directory

logger = get_logger(__name__)

ADAPT_COMMAND = (sys.executable, "-m", "clms_monai", "adapt")
_MAX_DETAIL_LINES = 20


class AdaptationRun:
    """One run, which the constructor starts. It starts from the initial model, so errors do not accumulate over runs.

    Attributes:
        task: the status, in the format of MONAI Label's `/train/` route.
    """

    def __init__(self, models: ModelStore, studies: Studies) -> None:
        self.task: dict[str, Any] = {
            "id": str(uuid.uuid4()),
            "status": "RUNNING",
            "start_ts": _format_current_time(),
            "details": [],
        }
        self._models = models
        self._input_directory = models.directory / "inputs"
        self._progress_path = get_run_directory(models.pending_path) / "progress.jsonl"
        self._final_progress: tuple[int, int] | None = None
        self._is_stopping = False
        self._process = subprocess.Popen(
            [*ADAPT_COMMAND, *self._prepare_arguments(studies)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._monitor_thread = threading.Thread(target=self._monitor_process, daemon=True)
        self._monitor_thread.start()

    @property
    def is_running(self) -> bool:
        return self.task["status"] == "RUNNING"

    def get_progress(self) -> tuple[int, int]:
        """Return the last step and the total step count."""
        return self._final_progress or read_progress(self._progress_path)

    def stop(self) -> None:
        """Kill the process. Checkpoints are written atomically, so a later run can resume from them."""
        self._is_stopping = True
        self._process.kill()
        self._monitor_thread.join()

    def _prepare_arguments(self, studies: Studies) -> list[str]:
        """Write the manifest and copy the corrections, which can change during the run. Return the CLI arguments."""
        cases = [studies.get_case(case_id) for case_id in studies.cases]
        mask_paths = [path for case in cases if (path := studies.find_verified_correction(case.id))]
        shutil.rmtree(self._input_directory, ignore_errors=True)
        shutil.rmtree(self._models.pending_path, ignore_errors=True)
        self._progress_path.unlink(missing_ok=True)
        manifest_path = write_unlabelled_manifest(self._input_directory / "studies.csv", cases)
        arguments = [
            f"--model={self._models.initial_path}",
            f"--data={manifest_path}",
            f"--output={self._models.pending_path}",
        ]
        if self._models.device:
            arguments.append(f"--device={self._models.device}")
        if mask_paths:
            corrections_directory = self._input_directory / "corrections"
            corrections_directory.mkdir()
            for path in mask_paths:
                shutil.copy(path, corrections_directory)
            arguments.append(f"--corrections={corrections_directory}")
            # A submitted mask is a label even if the user accepted the prediction unchanged.
            arguments.append("--set=adaptation#corrections_are_reviewed=true")
        self._log_line(f"Adapting on {len(cases)} scans, {len(mask_paths)} of them with a corrected mask.")
        return arguments

    def _monitor_process(self) -> None:
        with self._process as process:
            for line in process.stdout or []:
                if line.strip():
                    self._log_line(line.strip())
        shutil.rmtree(self._input_directory, ignore_errors=True)
        self._final_progress = read_progress(self._progress_path)
        status, result = self._finish_run()
        result = redact_text(result)
        self._log_line(result)
        self.task = {**self.task, "status": status, "result": result, "end_ts": _format_current_time()}

    def _finish_run(self) -> tuple[str, str]:
        """Serve the adapted model if the process succeeded. Return the final status and its description."""
        unchanged_message = f"The model in use is still {self._models.current.path}."
        if self._is_stopping:
            return "STOPPED", f"Adaptation was stopped. {unchanged_message}"
        if self._process.returncode:
            return "ERROR", f"Adaptation failed with exit status {self._process.returncode}. {unchanged_message}"
        try:
            outcome = self._models.promote_pending_model()
        except Exception as error:  # an uncaught exception would end this thread with the status still RUNNING
            return "ERROR", f"The adapted model cannot be loaded: {error} {unchanged_message}"
        return "DONE", f"{outcome} The model in use is now {self._models.current.path}."

    def _log_line(self, line: str) -> None:
        logger.info("%s", line)
        details = [*self.task["details"], redact_text(line)][-_MAX_DETAIL_LINES:]
        # Replace the dictionary instead of mutating it: a request may be serialising it.
        self.task = {**self.task, "details": details}


def read_progress(path: Path) -> tuple[int, int]:
    """Return `step` and `total_steps` of the last complete line of a `progress.jsonl`, or (0, 1) if there is none."""
    try:
        complete_lines = path.read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        complete_lines = []
    if not complete_lines:
        return 0, 1
    event = json.loads(complete_lines[-1])
    return event["step"], max(event["total_steps"], 1)  # Slicer divides by the total


def _format_current_time() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S")
