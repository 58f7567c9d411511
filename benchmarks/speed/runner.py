"""Runs each measurement in its own process, and caches the result on disk."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.speed.inputs import Inputs

# `seconds`, usually `wall_seconds` and `peak_gb`, and whatever else the measured function returns.
type Measurement = dict[str, Any]

_CALL_SCRIPT = "import json, sys, {module}; print(json.dumps({module}.{function}(**json.loads(sys.argv[1]))))"
# A child process inherits the peak resident set size of its parent, so the parent is this small launcher.
_LAUNCHER_SCRIPT = """
import json, resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.check_call(sys.argv[1:])
wall_seconds = time.perf_counter() - start_time
print(json.dumps([wall_seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024e-9]))
"""


def measure_process(*arguments: object) -> Measurement:
    """Run Python with `arguments`. If its last line of output is a JSON object, that updates the measurement."""
    command = [sys.executable, "-c", _LAUNCHER_SCRIPT, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{command[3:]} failed:\n{process.stderr}")
    *output_lines, launcher_line = process.stdout.splitlines()
    wall_seconds, peak_gb = json.loads(launcher_line)
    measurement = {"seconds": wall_seconds, "wall_seconds": wall_seconds, "peak_gb": peak_gb}
    if output_lines and output_lines[-1].startswith("{"):
        measurement |= json.loads(output_lines[-1])
    return measurement


class SpeedRunner:
    """Measures the rows of one group. Each measurement has a `key`, and is made only if that key has no result."""

    def __init__(self, input_directory: Path, measurement_directory: Path, device: str) -> None:
        self.inputs = Inputs(input_directory)
        self.device = device
        self._measurement_directory = measurement_directory

    def get_output_directory(self, key: str) -> Path:
        """Return the directory for the files that the measurement `key` writes. It is empty when that starts."""
        return self._measurement_directory / key

    def run_cached(self, key: str, measure: Callable[[], Any]) -> Any:
        """Return the stored result of `key`, or else call `measure` and store its result as JSON."""
        path = self._measurement_directory / f"{key}.json"
        if not path.exists():
            output_directory = self.get_output_directory(key)
            if output_directory.exists():  # left by an interrupted run
                shutil.rmtree(output_directory)
            output_directory.mkdir(parents=True)
            temporary_path = path.with_suffix(".tmp")
            temporary_path.write_text(json.dumps(measure()))
            temporary_path.replace(path)
        return json.loads(path.read_text())

    def run_process(self, key: str, *arguments: object) -> Measurement:
        """Measure Python with the command-line `arguments`."""
        return self.run_cached(key, lambda: measure_process(*arguments))

    def run_function(self, key: str, function: Callable[..., Measurement], /, **options: object) -> Measurement:
        """Measure the module-level `function(**options)` in a new process. Paths are passed as strings."""
        script = _CALL_SCRIPT.format(module=function.__module__, function=function.__name__)
        return self.run_process(key, "-c", script, json.dumps(options, default=str))
