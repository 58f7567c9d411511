"""The duration of a job over several attempts."""

import time

import pytest

from clms_monai.comparison.timer import measure_duration

ATTEMPT_SECONDS = 0.2


@pytest.fixture
def timer_path(tmp_path):
    """The timer file of an interrupted attempt at the job `first`."""

    def run_until_interrupted():
        time.sleep(ATTEMPT_SECONDS)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        measure_duration(run_until_interrupted, tmp_path / "timer", "first")
    return tmp_path / "timer"


def test_duration_includes_earlier_attempts(timer_path):
    assert measure_duration(lambda: None, timer_path, "first") >= ATTEMPT_SECONDS


def test_duration_excludes_other_jobs(timer_path):
    assert measure_duration(lambda: None, timer_path, "second") < ATTEMPT_SECONDS
