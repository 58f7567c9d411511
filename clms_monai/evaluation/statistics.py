"""Summaries and tests over the cases table. The patient is the unit of resampling and testing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import wilcoxon

from clms_monai.evaluation.columns import ALL_SITES, get_metric_columns, is_tested_metric

ALPHA = 0.05
BOOTSTRAP_SAMPLE_COUNT = 2000
MIN_PATIENTS_FOR_INTERVAL = 5
MIN_PATIENTS_FOR_TEST = 6  # with five patients, the smallest two-sided p is 0.0625
HARD_CASE_DICE_THRESHOLD = 0.75
_MAX_CHANGE = 1e12  # replaces an infinite change; it exceeds any distance, and ranks depend only on order

type Stage = str | Sequence[str]  # the sites of one training or adaptation run: a list, or their names joined by "+"


def compute_bootstrap_interval(values: pd.Series, patients: pd.Series, seed: int) -> tuple[float, float]:
    """Return the 95% percentile interval of the mean of `values`, resampling whole patients.

    Both limits are NaN if a value is not finite or if there are too few patients.
    """
    by_patient = values.groupby(patients)
    sums = by_patient.sum().to_numpy()
    counts = by_patient.size().to_numpy()
    if len(sums) < MIN_PATIENTS_FOR_INTERVAL or not np.isfinite(values).all():
        return math.nan, math.nan
    sample_indices = np.random.default_rng(seed).integers(len(sums), size=(BOOTSTRAP_SAMPLE_COUNT, len(sums)))
    low, high = np.percentile(sums[sample_indices].sum(1) / counts[sample_indices].sum(1), [2.5, 97.5])
    return float(low), float(high)


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Apply Holm's step-down correction. A NaN does not count as a test, and stays NaN."""
    test_count = np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values)[:test_count]
    corrected = np.full(len(p_values), math.nan)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(test_count, 0, -1)).clip(max=1)
    return corrected


def summarise_metrics(cases: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Return one row per site, model, class and metric. An infinite distance makes the mean infinite."""
    rows = []
    for site, site_cases in group_by_site(cases):
        for (model, class_name), group in site_cases.groupby(["model", "class"], sort=False):
            for metric in get_metric_columns(cases):
                row = {"site": site, "model": model, "class": class_name, "metric": metric}
                rows.append(row | _summarise_metric(group, metric, seed))
    return pd.DataFrame(rows)


def get_model_pairs(models: Sequence[str], all_pairs: bool) -> list[tuple[str, str]]:
    """Return (baseline, model) pairs: all of them, or those whose baseline is the first model."""
    return [pair for pair in combinations(models, 2) if all_pairs or pair[0] == models[0]]


def compare_models(cases: pd.DataFrame, seed: int = 0, *, all_pairs: bool = False) -> pd.DataFrame:
    """Return paired Wilcoxon tests of each model against the first, or of all pairs of models.

    Holm's correction runs over the models and classes of one metric at one site.
    """
    pairs = get_model_pairs(list(cases["model"].unique()), all_pairs)
    rows: list[dict[str, Any]] = []
    for site, site_cases in group_by_site(cases):
        for metric in filter(is_tested_metric, get_metric_columns(cases)):
            family: list[dict[str, Any]] = []
            for class_name, group in site_cases.groupby("class", sort=False):
                for baseline, model in pairs:
                    paired_cases = pair_cases(group, baseline, model, metric)
                    row = {"site": site, "baseline": baseline, "model": model, "class": class_name, "metric": metric}
                    if len(paired_cases):
                        family.append(row | _test_change(paired_cases, seed))
            p_values = np.array([row["p"] for row in family])
            test_count = int(np.isfinite(p_values).sum())
            for test, p_holm in zip(family, apply_holm_correction(p_values), strict=True):
                rows.append(test | {"p_holm": p_holm, "note": _describe_power_limit(test["patients"], test_count)})
    return pd.DataFrame(rows)


def pair_cases(cases: pd.DataFrame, baseline: str, model: str, metric: str) -> pd.DataFrame:
    """Return `patient`, `before`, `after` and `change` for the cases of one class that both models have a value for."""
    before = cases[cases["model"] == baseline].set_index("case")
    after = cases[cases["model"] == model].set_index("case")
    pairs = pd.DataFrame({"patient": before["patient"], "before": before[metric], "after": after[metric]}).dropna()
    # If both distances are infinite, the change is 0, although inf - inf is NaN.
    is_changed = pairs["after"] != pairs["before"]
    return pairs.assign(change=(pairs["after"] - pairs["before"]).where(is_changed, 0.0))


def split_by_difficulty(cases: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Return the change in Dice for the cases that the first model scores below 0.75, and for the other cases.

    Selection by a low score biases the change upwards (regression to the mean), so this split is not tested.
    """
    baseline, *models = cases["model"].unique()
    rows = []
    for site, site_cases in group_by_site(cases):
        for class_name, group in site_cases.groupby("class", sort=False):
            for model in models:
                paired_cases = pair_cases(group, baseline, model, "dice")
                is_hard = paired_cases["before"] < HARD_CASE_DICE_THRESHOLD
                subsets = {
                    f"below {HARD_CASE_DICE_THRESHOLD}": paired_cases[is_hard],
                    f"{HARD_CASE_DICE_THRESHOLD} or above": paired_cases[~is_hard],
                }
                for dice_range, subset in subsets.items():
                    row = {"site": site, "model": model, "class": class_name, "baseline_dice": dice_range}
                    rows.append(row | _summarise_change(subset, seed))
    return pd.DataFrame(rows)


def compute_forgetting(cases: pd.DataFrame, stages: Mapping[str, Sequence[Stage]]) -> pd.DataFrame:
    """Return the mean Dice by site, class and model, and its decrease since the stage that learned the site.

    `stages` lists each model's stages in order. The reference for a site is the nearest earlier model whose stages are
    this model's stages up to the first one that contains the site.
    """
    mean_dice = cases.groupby(["site", "class", "model"], sort=False)["dice"].mean()
    models = list(cases["model"].unique())
    rows = []
    for (site, class_name, model), dice in mean_dice.items():
        reference = _find_reference_model(site, models[: models.index(model)], list(stages[model]), stages)
        rows.append(
            {
                "site": site,
                "class": class_name,
                "model": model,
                "stage": " > ".join(stage if isinstance(stage, str) else "+".join(stage) for stage in stages[model]),
                "dice": dice,
                "learned_by": reference or "",
                "forgetting": mean_dice[site, class_name, reference] - dice if reference else math.nan,
            }
        )
    return pd.DataFrame(rows)


def _find_reference_model(
    site: str, earlier_models: Sequence[str], history: list[Stage], stages: Mapping[str, Sequence[Stage]]
) -> str | None:
    for index, stage in enumerate(history[:-1]):
        contains_site = f"+{site}+" in f"+{stage}+" if isinstance(stage, str) else site in stage
        if contains_site:
            ancestors = [model for model in earlier_models if list(stages[model]) == history[: index + 1]]
            return ancestors[-1] if ancestors else None
    return None


def group_by_site(cases: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each site with its rows. Several sites are preceded by `ALL_SITES` with all rows."""
    if cases["site"].nunique() > 1:
        yield ALL_SITES, cases
    yield from cases.groupby("site", sort=False)


def _summarise_metric(cases: pd.DataFrame, metric: str, seed: int) -> dict[str, float]:
    values = cases[metric].dropna()
    finite_values = values[np.isfinite(values)]
    low, high = compute_bootstrap_interval(values, cases["patient"][values.index], seed)
    return {
        "cases": len(cases),
        "patients": cases["patient"].nunique(),
        "mean": values.mean(),
        "sd": values.std() if len(finite_values) == len(values) else math.nan,
        "median": values.median(),
        "ci_low": low,
        "ci_high": high,
        "infinite": len(values) - len(finite_values),
        "undefined": len(cases) - len(values),
        "mean_of_finite": finite_values.mean(),
    }


def _summarise_change(paired_cases: pd.DataFrame, seed: int) -> dict[str, float]:
    low, high = compute_bootstrap_interval(paired_cases["change"], paired_cases["patient"], seed)
    with np.errstate(invalid="ignore"):  # the mean of inf and -inf is undefined
        change = paired_cases["change"].mean()
    return {
        "cases": len(paired_cases),
        "patients": paired_cases["patient"].nunique(),
        "before": paired_cases["before"].mean(),
        "after": paired_cases["after"].mean(),
        "change": change,
        "ci_low": low,
        "ci_high": high,
    }


def _test_change(paired_cases: pd.DataFrame, seed: int) -> dict[str, float]:
    finite_changes = paired_cases["change"].clip(-_MAX_CHANGE, _MAX_CHANGE)
    # Rounding turns changes that differ only by floating-point error into ties.
    changes = finite_changes.groupby(paired_cases["patient"]).mean().round(12).to_numpy()
    if len(changes) < MIN_PATIENTS_FOR_TEST:
        p_value = math.nan
    else:
        # Dropping zeros here, as the test does, lets SciPy use the exact distribution.
        p_value = float(wilcoxon(changes[changes != 0]).pvalue) if changes.any() else 1.0
    counts = {"rose": int((paired_cases["change"] > 0).sum()), "fell": int((paired_cases["change"] < 0).sum())}
    return _summarise_change(paired_cases, seed) | counts | {"p": p_value}


def _describe_power_limit(patient_count: int, test_count: int) -> str:
    if patient_count < MIN_PATIENTS_FOR_TEST:
        return f"too few patients for a test ({patient_count}; the minimum is {MIN_PATIENTS_FOR_TEST})"
    if test_count * 2.0 ** (1 - patient_count) >= ALPHA:
        return f"too few patients ({patient_count}) for any of {test_count} corrected tests to reach p < {ALPHA}"
    return ""
