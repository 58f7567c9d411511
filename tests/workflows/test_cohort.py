import pytest

from clms_monai.workflows.cohort import Cohort


@pytest.fixture
def cohort(tmp_path):
    rows = ["a,train,p1", "b,test,p2", "c,,p3", "d,,p2"]
    for row in rows:
        (tmp_path / f"{row[0]}.nii").touch()
    lines = ["case,split,patient,image", *(f"{row},{row[0]}.nii" for row in rows)]
    (tmp_path / "data.csv").write_text("\n".join(lines))
    return Cohort(data=tmp_path / "data.csv")


def test_adaptation_uses_cases_without_a_split_unless_their_patient_is_held_out(cohort):
    assert [case.id for case in cohort.adaptation_cases] == ["a", "c"]


def test_log_counts_used_and_excluded_cases(cohort, caplog):
    caplog.set_level("INFO", "clms_monai")
    cohort.log_selection(cohort.train, "training")
    assert "Using 1 of 4 cases for training; leaving out 1 in the test split, 2 without a split." in caplog.messages
