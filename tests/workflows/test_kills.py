"""A run that is killed repeatedly resumes to the result of an uninterrupted run."""

import random
import subprocess
import sys
import time

import pytest

from tests.tiny_models import format_cli_arguments, read_file_contents

pytestmark = pytest.mark.slow
KILL_COUNT = 20
MAX_KILL_DELAY_SECONDS = 0.1  # longer than a step or a checkpoint write


def start_adaptation(options, output):
    command = [sys.executable, "-m", "clms_monai", "adapt", *format_cli_arguments(options), "--output", str(output)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def read_log_until_training_starts(process):
    log = ""
    while "steps on" not in log:
        line = process.stdout.readline()
        assert line, log
        log += line
    return log


def get_checkpoint_times(run_directory):
    return [path.stat().st_mtime_ns for path in run_directory.glob("checkpoint-*")]


def test_killed_adaptation_resumes_exactly(tmp_path, phantoms, source_model):
    options = {"model": source_model, "data": phantoms, "site": "site_b", "steps": 240, "batch_size": 2}
    options |= {"report": False, "adaptation#runner#checkpoint_seconds": 0, "judge_def#patience": 99}
    with start_adaptation(options, tmp_path / "expected") as process:
        log, _ = process.communicate()
        assert process.returncode == 0, log

    run_directory = tmp_path / "killed.run"
    rng = random.Random(0)
    for kill_index in range(KILL_COUNT):
        previous_times = get_checkpoint_times(run_directory)
        with start_adaptation(options, tmp_path / "killed") as process:
            log = read_log_until_training_starts(process)
            while get_checkpoint_times(run_directory) == previous_times and process.poll() is None:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, MAX_KILL_DELAY_SECONDS))
            process.kill()
        assert ("Resuming from step" in log) == (kill_index > 0)

    with start_adaptation(options, tmp_path / "killed") as process:
        log, _ = process.communicate()
        assert process.returncode == 0, log
    assert "Resuming from step" in log
    assert read_file_contents(tmp_path / "killed") == read_file_contents(tmp_path / "expected")
    assert not run_directory.exists()
