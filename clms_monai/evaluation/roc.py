"""Metrics of a binary classifier.

`is_positive` is boolean and `scores` is float, both (cases,). A score at or above a threshold is a positive prediction.
"""

import math

import numpy as np
from scipy import stats

from clms_monai.evaluation.statistics import MIN_PATIENTS_FOR_INTERVAL

_OPERATING_POINT = 0.95 - 1e-9  # the margin absorbs rounding in rates that equal 0.95


def compute_roc_curve(is_positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sensitivity and specificity at each distinct threshold, and those thresholds, in descending order."""
    thresholds = np.append(np.inf, np.unique(scores)[::-1])
    false_negative_rate = np.searchsorted(np.sort(scores[is_positive]), thresholds) / is_positive.sum()
    specificity = np.searchsorted(np.sort(scores[~is_positive]), thresholds) / (~is_positive).sum()
    return 1 - false_negative_rate, specificity, thresholds


def find_optimal_threshold(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the threshold that maximises sensitivity plus specificity. Ties go to the one nearest 0.5."""
    sensitivity, specificity, thresholds = compute_roc_curve(is_positive, scores)
    youden_index = (sensitivity + specificity - 1)[1:]
    upper_bounds = thresholds[1:]
    lower_bounds = np.append(thresholds[2:], 0)
    candidates = np.where((lower_bounds < 0.5) & (upper_bounds >= 0.5), 0.5, (lower_bounds + upper_bounds) / 2)
    optimal = candidates[np.isclose(youden_index, youden_index.max())]
    return float(optimal[np.abs(optimal - 0.5).argmin()])


def compute_threshold_metrics(is_positive: np.ndarray, scores: np.ndarray, threshold: float) -> dict[str, float]:
    """Return the metrics at `threshold`, and at the best points of the curve that reach 95%, without interpolation."""
    predicted = scores >= threshold
    f1_scores = [_compute_f1(is_positive, predicted), _compute_f1(~is_positive, ~predicted)]
    sensitivity, specificity, _ = compute_roc_curve(is_positive, scores)
    return {
        "weighted_f1": float(np.average(f1_scores, weights=[is_positive.sum(), (~is_positive).sum()])),
        "sensitivity": float(predicted[is_positive].mean()),
        "specificity": float((~predicted[~is_positive]).mean()),
        "sensitivity_at_95_specificity": float(sensitivity[specificity >= _OPERATING_POINT].max()),
        "specificity_at_95_sensitivity": float(specificity[sensitivity >= _OPERATING_POINT].max()),
    }


def compute_placement_values(is_positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return, for each case, the fraction of the other class that it is correctly ranked against. Ties count half.

    These are DeLong's placement values. Their mean over either class is the AUC.
    """
    lower_counts = stats.rankdata(scores)
    for group in (is_positive, ~is_positive):
        lower_counts[group] -= stats.rankdata(scores[group])
    return np.where(is_positive, lower_counts / (~is_positive).sum(), 1 - lower_counts / is_positive.sum())


def compute_standard_error(is_positive: np.ndarray, placement_values: np.ndarray, patients: np.ndarray) -> float:
    """Return the standard error of an AUC, or of a difference of two; NaN if there are too few patients.

    This is DeLong's estimator (1988), as Obuchowski (1997) extends it to several images per patient.
    """
    _, patient_indices = np.unique(patients, return_inverse=True)
    positive_patient_count = len(np.unique(patient_indices[is_positive]))
    negative_patient_count = len(np.unique(patient_indices[~is_positive]))
    if min(positive_patient_count, negative_patient_count) < MIN_PATIENTS_FOR_INTERVAL:
        return math.nan
    deviations = placement_values - placement_values[is_positive].mean()
    positive_sums = np.bincount(patient_indices, deviations * is_positive) / is_positive.sum()
    negative_sums = np.bincount(patient_indices, deviations * ~is_positive) / (~is_positive).sum()
    patient_count = len(positive_sums)
    variance = (
        positive_sums @ positive_sums * positive_patient_count / (positive_patient_count - 1)
        + negative_sums @ negative_sums * negative_patient_count / (negative_patient_count - 1)
        + 2 * positive_sums @ negative_sums * patient_count / (patient_count - 1)
    )
    return math.sqrt(max(0, variance))


def compute_auc_interval(auc: float, standard_error: float) -> tuple[float, float]:
    """Return the 95% interval, computed on the logit scale to stay within [0, 1]; NaN unless `standard_error` > 0."""
    if not standard_error > 0:
        return math.nan, math.nan
    odds = auc / (1 - auc) * np.exp(stats.norm.ppf([0.025, 0.975]) * standard_error / (auc * (1 - auc)))
    low, high = odds / (1 + odds)
    return float(low), float(high)


def compute_paired_test(change: float, standard_error: float) -> dict[str, float]:
    """Return the 95% interval of a `change` in AUC, and its two-sided p-value."""
    if not standard_error > 0:
        return {"ci_low": math.nan, "ci_high": math.nan, "p": 1.0 if change == standard_error == 0 else math.nan}
    low, high = stats.norm.interval(0.95, change, standard_error)
    return {"ci_low": float(low), "ci_high": float(high), "p": float(2 * stats.norm.sf(abs(change) / standard_error))}


def _compute_f1(is_positive: np.ndarray, predicted: np.ndarray) -> float:
    return 2 * (is_positive & predicted).sum() / (is_positive.sum() + predicted.sum())
