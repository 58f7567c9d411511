"""The table and the report of stored runs whose scores are known."""

import math
from pathlib import Path

import pandas as pd
import pytest

from clms_monai.comparison.report import write_report
from clms_monai.comparison.results import MEAN, Comparison
from clms_monai.comparison.run import DONE, SOURCE, TARGET, Run, Scoring
from clms_monai.comparison.sites import Site
from clms_monai.comparison.tables import create_main_table
from clms_monai.io import Case, write_json
from clms_monai.reporting.evaluation_files import to_records
from clms_monai.reporting.markup import format_markdown_tables

CLASSES = ["left", "<i>right</i>"]
TARGET_CASES = [Case(f"{index:03}", (), split="test" if index > 5 else "train") for index in range(8)]
TARGET_SITE = Site(Path(), "007", TARGET_CASES)
SOURCE_SITE = Site(Path(), "source", [Case("a", (), split="test")])


def create_score_records(scoring, model_name, dice, has_empty_mask):
    """The case at `index` scores `dice * (1 + index / 100)` in the first class, and 0.1 less in the second."""
    (site,) = scoring.sites
    rows = []
    for case in scoring.get_cases(site):
        case_index = site.cases.index(case)
        for class_index, class_name in enumerate(CLASSES):
            row = {"case": case.id, "site": site.name, "model": model_name, "class": class_name, "status": "ok"}
            row["dice"] = dice * (1 + case_index / 100) - class_index / 10
            row["asd_mm"] = math.inf if has_empty_mask and case_index == class_index == 0 else 2.0
            rows.append(row)
    return to_records(pd.DataFrame(rows))


def store_run(
    root, name, seed, dice, *, has_empty_mask=False, adapt_seconds=60, predict_seconds=8, status=DONE, **fields
):
    """Write the records of a finished run. `seed` is None for the unadapted model, at the target or at the source."""
    scorings = {}
    if name != "source":
        scorings[TARGET] = Scoring(sites=[TARGET_SITE], split="test" if fields.get("is_test_only") else None)
    if name != "unadapted":
        scorings[SOURCE] = Scoring(sites=[SOURCE_SITE], split="test")
    run = Run(
        name=name,
        site=None if name == "source" else TARGET_SITE.name,
        directory=root / f"{name}{seed}",
        model=root,
        inputs={},
        scorings=scorings,
        adapt_options=None if seed is None else {"seed": seed},
        **fields,
    )
    seconds = adapt_seconds if run.adapt_options else 0
    write_json(run.directory / "run.json", {"status": status, "outcome": "Why.", "seconds": seconds})
    for step, scoring in scorings.items():
        records = create_score_records(scoring, name, dice, has_empty_mask)
        write_json(run.directory / f"{step}.json", {"seconds": predict_seconds, "cases": records})
    return run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return [
        store_run(root, "source", None, 0.9),
        store_run(root, "unadapted", None, 0.4, has_empty_mask=True),
        store_run(root, "clms_plus", 0, 0.7),
        store_run(root, "clms_plus", 1, 0.9, adapt_seconds=180),
        store_run(root, "tta", 0, 0.6, adapt_seconds=6, predict_seconds=122, adapts_at_prediction=True),
        store_run(root, "tta", 1, 0.0, status="diverged", adapts_at_prediction=True),
        store_run(root, "supervised", 0, 0.85, is_test_only=True, supervision="target labels"),
        store_run(root, "adabn", 0, 0.0, status="not applicable"),
    ]


@pytest.fixture(scope="module")
def comparison(runs):
    return Comparison(runs, {}, CLASSES, "clms_plus")


def get_row(comparison, method, split="all", class_name="left"):
    return comparison.table.set_index(["split", "class", "method"]).loc[split, class_name, method]


def test_seeds_are_averaged_within_each_case(comparison):
    row = get_row(comparison, "clms_plus")
    assert (row["site"], row["cases"], row["patients"], row["seeds"]) == ("007", 8, 8, 2)
    assert row["dice"] == pytest.approx(0.8 * 1.035)
    assert 0.8 < row["dice_ci_low"] < row["dice"] < row["dice_ci_high"] < 0.8 * 1.07
    assert row["dice_seed_sd"] == pytest.approx(0.2 * 1.035 / math.sqrt(2))


def test_mean_of_the_classes_has_its_own_row(comparison):
    assert get_row(comparison, "clms_plus", class_name=MEAN)["dice"] == pytest.approx(0.8 * 1.035 - 0.05)


@pytest.mark.parametrize(("method", "expected"), [("unadapted", 0.9), ("clms_plus", 0.8)])
def test_source_dice_is_that_of_the_method(comparison, method, expected):
    assert get_row(comparison, method)["source_dice"] == pytest.approx(expected)


def test_empty_mask_makes_the_mean_distance_infinite(comparison):
    distances = [get_row(comparison, "unadapted", class_name=name)["asd_mm"] for name in (*CLASSES, MEAN)]
    assert distances == [math.inf, 2, math.inf]
    assert "∞ (other 7: 2.00)" in format_markdown_tables([create_main_table(comparison)])


def test_supervised_method_is_compared_only_on_the_test_split(comparison):
    table = comparison.table
    assert set(table["split"][table["method"] == "supervised"]) == {"test"}
    assert set(table["cases"][table["split"] == "test"].dropna()) == {2}
    assert get_row(comparison, "clms_plus", "test")["dice"] == pytest.approx(0.8 * 1.065)


def test_methods_are_tested_against_the_reference(comparison):
    row = get_row(comparison, "tta")
    assert (row["against"], row["dice_change"]) == ("clms_plus", pytest.approx(-0.2 * 1.035))
    # All eight differences have the same sign. Holm's correction covers two methods and three classes.
    assert (row["dice_p"], row["dice_p_holm"]) == pytest.approx((2 / 2**8, 6 * 2 / 2**8))
    assert math.isnan(get_row(comparison, "clms_plus")["dice_p"])


def test_unadapted_model_replaces_a_reference_without_results(runs):
    comparison = Comparison([run for run in runs if run.name != "clms_plus"], {}, CLASSES, "clms_plus")
    assert get_row(comparison, "tta")["against"] == "unadapted"
    assert "against the unadapted model, since clms_plus has no result" in create_main_table(comparison).note


def test_minutes_include_adaptation_during_prediction(comparison):
    assert [get_row(comparison, name)["minutes"] for name in ("unadapted", "clms_plus", "tta")] == [0, 2, 2]


def test_note_names_the_seed_that_diverged(comparison):
    assert get_row(comparison, "tta")["note"] == "without seed 1 (diverged: Why.)"


def test_inapplicable_method_has_a_note_and_no_score(comparison):
    assert get_row(comparison, "adabn")["note"] == "not applicable: Why."
    assert math.isnan(get_row(comparison, "adabn")["dice"])


def test_table_and_report_are_created_if_every_run_failed(runs, tmp_path):
    comparison = Comparison(runs, {run.directory: "No disk." for run in runs}, CLASSES, "clms_plus")
    assert {cells[-1] for cells in create_main_table(comparison).rows} == {"failed: No disk."}
    write_report(tmp_path, comparison, "")
    assert "tta: failed in 2 runs." in (tmp_path / "report.html").read_text()


@pytest.fixture(scope="module")
def report_html(comparison, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    write_report(directory, comparison, "<script>description")
    return (directory / "report.html").read_text()


def test_report_names_the_best_method(report_html):
    assert "007, all cases: clms_plus has the highest mean Dice, 0.778." in report_html


def test_report_escapes_user_text(report_html):
    assert "&lt;i&gt;right" in report_html
    assert "<i>right" not in report_html
    assert "<script>description" not in report_html
