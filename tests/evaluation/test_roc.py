import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from clms_monai.evaluation import roc

TRUTH = np.array([0, 0, 0, 1, 0, 1], bool)
SCORES = np.array([0.1, 0.2, 0.3, 0.4, 0.6, 0.9])


def create_sample(seed, case_count=40):
    """Return diagnoses, and scores that have ties."""
    truth = np.arange(case_count) % 3 == 0
    return truth, (truth + np.random.default_rng(seed).normal(size=case_count)).round(1)


def compute_standard_error(truth, scores, patients):
    return roc.compute_standard_error(truth, roc.compute_placement_values(truth, scores), patients)


@pytest.mark.parametrize("seed", range(3))
def test_mean_placement_value_is_the_mann_whitney_auc(seed):
    truth, scores = create_sample(seed)
    expected = mannwhitneyu(scores[truth], scores[~truth]).statistic / (truth.sum() * (~truth).sum())
    assert roc.compute_placement_values(truth, scores)[truth].mean() == pytest.approx(expected)


def test_area_under_the_curve_is_the_mean_placement_value():
    truth, scores = create_sample(0)
    sensitivity, specificity, _ = roc.compute_roc_curve(truth, scores)
    expected = roc.compute_placement_values(truth, scores)[truth].mean()
    assert np.trapezoid(sensitivity, 1 - specificity) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_standard_error_is_delongs(seed):
    truth, scores = create_sample(seed)
    pairwise = (np.sign(scores[truth][:, None] - scores[~truth]) + 1) / 2
    variance = sum(pairwise.mean(axis).var(ddof=1) / pairwise.shape[1 - axis] for axis in (0, 1))
    assert compute_standard_error(truth, scores, np.arange(40)) == pytest.approx(variance**0.5)


def test_repeated_images_of_a_patient_do_not_reduce_the_standard_error():
    arrays = (*create_sample(0), np.arange(40))
    repeated = [np.tile(array, 3) for array in arrays]
    assert compute_standard_error(*repeated) == pytest.approx(compute_standard_error(*arrays))


def test_standard_error_needs_five_patients_of_each_diagnosis():
    assert np.isnan(compute_standard_error(*create_sample(0, case_count=9), np.arange(9)))


def test_threshold_metrics_match_known_values():
    expected = {
        "weighted_f1": (2 * 0.5 + 4 * 0.75) / 6,
        "sensitivity": 0.5,
        "specificity": 0.75,
        "sensitivity_at_95_specificity": 0.5,
        "specificity_at_95_sensitivity": 0.75,
    }
    assert roc.compute_threshold_metrics(TRUTH, SCORES, 0.5) == pytest.approx(expected)


def test_optimal_threshold_lies_midway_between_scores():
    assert roc.find_optimal_threshold(TRUTH, SCORES) == pytest.approx(0.35)


def test_threshold_of_one_half_is_preferred():
    assert roc.find_optimal_threshold(np.array([False, True]), np.array([0.4, 0.99])) == 0.5


def test_auc_interval_is_computed_on_the_logit_scale():
    assert roc.compute_auc_interval(0.5, 0.1) == pytest.approx((0.3135, 0.6865), abs=1e-4)


def test_auc_interval_is_undefined_without_variance():
    assert np.isnan(roc.compute_auc_interval(1.0, 0.0)).all()


def test_paired_test_matches_the_normal_distribution():
    assert roc.compute_paired_test(0.196, 0.1) == pytest.approx({"ci_low": 0, "ci_high": 0.392, "p": 0.05}, abs=1e-4)
