import json

import pytest

from clms_monai.engine.progress import ProgressFileWriter, ProgressLogger
from tests.engine.factories import create_trainer


@pytest.mark.parametrize(("line_index", "expected_step"), [(0, 1), (-1, 3)])
def test_progress_file_has_events_for_the_first_and_the_last_step(tmp_path, line_index, expected_step):
    path = tmp_path / "progress.jsonl"
    create_trainer(lambda weight, batch: weight, handlers=[ProgressFileWriter(path)]).run()
    event = json.loads(path.read_text().splitlines()[line_index])
    assert event == {"step": expected_step, "total_steps": 3, "stage": "only"}


@pytest.mark.parametrize(("step_seconds", "expects_warning"), [([20_000, 20, 20], False), ([20, 20_000, 20], True)])
def test_first_step_does_not_enter_the_estimate(monkeypatch, caplog, step_seconds, expects_warning):
    elapsed_seconds = []
    monkeypatch.setattr("clms_monai.engine.progress.monotonic", lambda: sum(elapsed_seconds))

    def compute_loss(weight, batch):
        elapsed_seconds.append(step_seconds[len(elapsed_seconds)])
        return weight

    create_trainer(compute_loss, handlers=[ProgressLogger()]).run()
    assert ("will take roughly" in caplog.text) == expects_warning
