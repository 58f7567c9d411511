"""Which outcomes of a run are final."""

import pytest

import clms_monai
from clms_monai import NotApplicableError
from clms_monai.comparison.run import Run
from clms_monai.io import write_json


@pytest.fixture
def run(tmp_path):
    return Run(
        name="a", site="b", directory=tmp_path, model=tmp_path, inputs={}, scorings={}, adapt_options={"seed": 0}
    )


def patch_adapt(monkeypatch, cause):
    def adapt(**options):
        raise NotApplicableError("It needs batch norm.") from cause

    monkeypatch.setattr(clms_monai, "adapt", adapt)


def test_an_inapplicable_method_is_final(run, monkeypatch):
    patch_adapt(monkeypatch, cause=None)
    run.execute()
    assert run.is_finished()


def test_a_wrapped_failure_is_not_final(run, monkeypatch):
    patch_adapt(monkeypatch, cause=RuntimeError("a bug"))
    with pytest.raises(NotApplicableError):
        run.execute()
    assert not run.is_finished()


def test_an_unversioned_not_applicable_record_is_not_final(run, tmp_path):
    write_json(tmp_path / "run.json", {"facts": {}, "status": "not applicable", "outcome": "", "seconds": None})
    assert not run.is_finished()
