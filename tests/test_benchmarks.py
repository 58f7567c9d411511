from importlib import import_module
from pathlib import Path

import pytest

from benchmarks.sites.plan import RUNS_BY_TABLE
from benchmarks.sites.tables import TABLE_BUILDERS
from benchmarks.speed.runner import SpeedRunner

REPOSITORY = Path(__file__).parents[1]
MODULE_NAMES = sorted(
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts)
    for path in (REPOSITORY / "benchmarks").rglob("*.py")
    if path.name != "__init__.py"
)


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_module_imports(module_name):
    assert import_module(module_name).__name__ == module_name


def test_every_table_has_a_builder():
    assert TABLE_BUILDERS.keys() == RUNS_BY_TABLE.keys()


def test_finished_measurement_is_reused_by_a_later_run(tmp_path):
    SpeedRunner(tmp_path, tmp_path, "cpu").run_cached("key", lambda: {"seconds": 1})
    assert SpeedRunner(tmp_path, tmp_path, "cpu").run_cached("key", lambda: {"seconds": 2}) == {"seconds": 1}


def test_interrupted_measurement_restarts_in_an_empty_directory(tmp_path):
    runner = SpeedRunner(tmp_path, tmp_path, "cpu")
    output_directory = runner.get_output_directory("key")
    output_directory.mkdir()
    (output_directory / "partial.nii").touch()
    assert runner.run_cached("key", lambda: len(list(output_directory.iterdir()))) == 0
