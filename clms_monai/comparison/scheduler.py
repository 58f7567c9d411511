"""Execution of the runs in an output directory that other processes may share."""

import traceback
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from clms_monai.comparison.run import DONE, Run
from clms_monai.errors import InputError
from clms_monai.redaction import get_logger, redact_text

logger = get_logger(__name__)


def execute_runs(runs: Sequence[Run]) -> dict[Path, str]:
    """Execute the unfinished runs, and return the error message of each failed run by its directory."""
    pending_runs = [run for run in runs if not run.is_finished()]
    logger.info("Runs to execute: %d of %d.", len(pending_runs), len(runs))
    failures = {}
    # The first pass skips locked runs. The second waits for them, and executes those that are still unfinished.
    for is_blocking in (False, True):
        locked_runs = []
        for run in pending_runs:
            run.directory.mkdir(parents=True, exist_ok=True)
            if is_blocking and not run.is_finished():
                logger.info("Waiting for %s, which another process has locked.", run)
            try:
                lock = FileLock(run.directory / ".lock").acquire(blocking=is_blocking)
            except Timeout:
                locked_runs.append(run)
                continue
            with lock:
                if cause := _try_execute(run):
                    failures[run.directory] = cause
        pending_runs = locked_runs
    return failures


def _try_execute(run: Run) -> str | None:
    """Execute `run`. If it raises, write the traceback to `error.txt` and return the error message."""
    error_path = run.directory / "error.txt"
    try:
        if not run.is_finished():
            logger.info("\nRunning %s.", run)
            run.execute()
    except Exception as error:  # a method can be third-party code, and its failure must not stop the other runs
        error_path.write_text(redact_text(traceback.format_exc()), encoding="utf-8")
        cause = str(error) if isinstance(error, InputError) else redact_text(f"{type(error).__name__}: {error}")
        logger.warning("%s failed: %s", run, cause)
        return cause
    error_path.unlink(missing_ok=True)
    if (record := run.read_record())["status"] != DONE:
        logger.warning("%s: %s. %s", run, record["status"], record["outcome"])
    return None
