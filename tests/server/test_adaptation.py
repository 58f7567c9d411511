"""The progress of a background adaptation."""

from clms_monai.server.adaptation import read_progress


def test_progress_ignores_an_incomplete_line(tmp_path):
    path = tmp_path / "progress.jsonl"
    path.write_text('{"step": 2, "total_steps": 121}\n{"step": 3, "total_steps": 121}\n{"step": 4, "to')
    assert read_progress(path) == (3, 121)
