import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from clms_monai.evaluation import statistics
from clms_monai.evaluation.results import Results
from clms_monai.reporting.summary import create_findings


def create_cases_table(metric="dice", *, patients=None, sites=None, **models):
    return pd.DataFrame(
        {
            "case": f"c{index}",
            "patient": str(patients[index] if patients else index),
            "site": sites[index] if sites else "",
            "model": model,
            "class": "organ",
            "status": "ok",
            metric: float(value),
        }
        for model, values in models.items()
        for index, value in enumerate(values)
    )


def test_summary_agrees_with_scipy():
    values = np.random.default_rng(1).random(40)
    row = statistics.summarise_metrics(create_cases_table(a=values)).iloc[0]
    assert [row["mean"], row["sd"], row["median"]] == pytest.approx(
        [values.mean(), stats.tstd(values), np.median(values)]
    )
    expected = stats.bootstrap([values], np.mean, method="percentile", random_state=0).confidence_interval
    assert [row["ci_low"], row["ci_high"]] == pytest.approx(list(expected), abs=0.01)


def test_more_scans_of_the_same_patients_leave_intervals_unchanged():
    before, after = np.random.default_rng(1).random((2, 8))
    once = create_cases_table(a=before, b=after)
    repeated = create_cases_table(a=np.tile(before, 10), b=np.tile(after, 10), patients=list(range(8)) * 10)
    for compute, columns in (
        (statistics.summarise_metrics, ["ci_low", "ci_high"]),
        (statistics.compare_models, ["ci_low", "p"]),
    ):
        pd.testing.assert_frame_equal(compute(once)[columns], compute(repeated)[columns])


def test_infinite_distance_is_included_in_the_mean_and_counted():
    row = statistics.summarise_metrics(create_cases_table("asd_mm", a=[1, 2, 3, 6, math.inf, math.nan])).iloc[0]
    assert row[["cases", "infinite", "undefined", "median", "mean_of_finite"]].tolist() == [6, 1, 1, 3, 3]
    assert row["mean"] == math.inf


def test_holm_correction_matches_known_values():
    corrected = statistics.apply_holm_correction(np.array([0.04, 0.01, math.nan, 0.03, 0.9]))
    assert corrected == pytest.approx([0.09, 0.04, math.nan, 0.09, 0.9], nan_ok=True)


def test_models_are_paired_by_case_and_corrected_together():
    a, b, c = np.random.default_rng(2).random((3, 12)) + [[0], [0.5], [0]]
    cases = create_cases_table(a=a, b=b, c=c)
    tests = statistics.compare_models(pd.concat([cases[:12], cases[12:24][::-1], cases[24:]]))
    expected = np.array([stats.wilcoxon(b, a).pvalue, stats.wilcoxon(c, a).pvalue])
    assert tests["p"].tolist() == pytest.approx(expected)
    assert tests["p_holm"].tolist() == pytest.approx(expected * [2, 1])


def test_all_pairs_adds_the_tests_between_later_models():
    cases = create_cases_table(a=[0.1], b=[0.2], c=[0.3])
    assert statistics.compare_models(cases, all_pairs=True)["baseline"].tolist() == ["a", "a", "b"]


def test_infinite_change_has_the_highest_rank():
    cases = create_cases_table("asd_mm", a=[2, 3, 4, 5, 6, 7, math.inf], b=[1, 1, 1, 1, 1, math.inf, math.inf])
    assert statistics.compare_models(cases)["p"][0] == pytest.approx(stats.wilcoxon([-1, -2, -3, -4, -5, 99]).pvalue)


@pytest.mark.parametrize(
    ("patient_count", "gain", "category", "expected_text"),
    [
        (8, 0.2, "better", "rises"),
        (8, -0.2, "worse", "falls"),
        (8, 0, "unclear", "not significant"),
        (5, 0.2, "unclear", "too few patients"),
        (1, 0.2, "unclear", "too few patients"),
    ],
)
def test_finding_reflects_significance(patient_count, gain, category, expected_text):
    before = np.linspace(0.4, 0.6, patient_count)
    (finding,) = create_findings(Results(create_cases_table(a=before, b=before * (1 + gain)), {}))
    assert finding.category == category
    assert expected_text in finding.headline


def test_note_reports_that_corrected_tests_cannot_reach_significance():
    tests = statistics.compare_models(create_cases_table(a=[0] * 6, b=range(1, 7), c=range(1, 7)))
    assert tests["note"].str.contains("too few patients").all()


def test_cases_are_split_by_the_dice_of_the_first_model():
    split = statistics.split_by_difficulty(create_cases_table(a=[0.2, 0.74, 0.75, 0.9], b=[0.6, 0.94, 0.75, 0.8]))
    assert split["cases"].tolist() == [2, 2]
    assert split["change"].tolist() == pytest.approx([0.3, -0.05])


def test_forgetting_is_measured_from_the_stage_that_learned_each_site():
    cases = create_cases_table(first=[0.9, 0.5, 0.4], second=[0.85, 0.8, 0.5], third=[0.8, 0.78, 0.9], sites="xyz")
    results = Results(cases, {"first": "x", "second": "xy", "third": "xyz"})
    matrix = results.forgetting.pivot(index="site", columns="model", values="forgetting").to_numpy()
    np.testing.assert_allclose(matrix, [[math.nan, 0.05, 0.1], [math.nan, math.nan, 0.02], [math.nan] * 3])
    assert any("At x, third lowers" in finding.headline for finding in create_findings(results))


@pytest.mark.parametrize("stage", ["x+y", ["x", "y"]])
def test_forgetting_covers_each_site_of_a_multi_site_stage(stage):
    cases = create_cases_table(first=[0.9, 0.8, 0.4], second=[0.85, 0.6, 0.9], sites="xyz")
    table = statistics.compute_forgetting(cases, {"first": [stage], "second": [stage, "z"]})
    assert table.query("model == 'second'")["forgetting"].tolist() == pytest.approx([0.05, 0.2, math.nan], nan_ok=True)
