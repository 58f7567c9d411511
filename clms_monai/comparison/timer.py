"""Measurement of the duration of a job that may be killed and resumed."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic

from clms_monai.io import write_json

_SAVE_INTERVAL_SECONDS = 5.0


def measure_duration(function: Callable[[], object], path: Path, job_id: str) -> float:
    """Call `function`, and return its seconds plus those that `path` records for earlier attempts at `job_id`."""
    previous_seconds = 0.0
    with suppress(OSError, ValueError, KeyError):
        previous_seconds = json.loads(path.read_bytes())[job_id]
    start_time = monotonic()
    stop_event = threading.Event()

    def save_duration() -> float:
        seconds = previous_seconds + monotonic() - start_time
        write_json(path, {job_id: seconds})
        return seconds

    def save_periodically() -> None:
        while not stop_event.wait(_SAVE_INTERVAL_SECONDS):
            save_duration()

    thread = threading.Thread(target=save_periodically, daemon=True)
    thread.start()
    try:
        function()
    finally:
        stop_event.set()
        thread.join()
        seconds = save_duration()
    return seconds
