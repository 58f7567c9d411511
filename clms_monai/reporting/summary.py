"""Summary sentences of an evaluation, for the log and the top of the report."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from clms_monai.evaluation.columns import format_count, format_metric_value, format_p_value
from clms_monai.evaluation.results import Results
from clms_monai.evaluation.statistics import ALPHA

MIN_REPORTED_DICE_DROP = 0.01
_STATUS_MESSAGES = {
    "missed": "{model} misses {name} entirely in {cases}, counted as Dice 0.",
    "spurious": "{model} finds {name} in {cases} where the label has none, counted as Dice 0.",
    "both empty": "Neither {model} nor the label has {name} in {cases}, counted as Dice 1.",
}

type FindingCategory = Literal["better", "worse", "unclear", "plain", "warning"]


@dataclass(frozen=True)
class Finding:
    """One statement about the results. `category` is also its CSS class."""

    category: FindingCategory
    headline: str
    detail: str = ""


def create_findings(results: Results) -> list[Finding]:
    """Return one finding per model and class, followed by warnings on sites that got worse and on empty masks."""
    if len(results.models) == 1:
        return _create_mean_findings(results) + _create_status_warnings(results)
    return _create_comparison_findings(results) + _create_status_warnings(results)


def _create_mean_findings(results: Results) -> list[Finding]:
    summary = results.summary
    rows = summary[(summary["site"] == results.overall_site) & (summary["metric"] == "dice")]
    mean_findings = []
    for row in rows.to_dict("records"):
        headline = (
            f"Mean {row['class']} Dice is {format_metric_value(row['mean'])} over {format_count(row['cases'], 'case')}."
        )
        detail = f"{_format_interval(row).capitalize()}; median {format_metric_value(row['median'])}."
        mean_findings.append(Finding("plain", headline, detail))
    return mean_findings


def _create_comparison_findings(results: Results) -> list[Finding]:
    comparisons = results.comparisons
    comparisons = comparisons[(comparisons["metric"] == "dice") & (comparisons["baseline"] == results.models[0])]
    is_overall = comparisons["site"] == results.overall_site
    site_comparisons = comparisons[~is_overall]
    comparison_findings = [
        _create_change_finding(row, site_comparisons, is_multiclass=len(results.classes) > 1)
        for row in comparisons[is_overall].to_dict("records")
    ]
    # The mean over all cases can rise while the mean at one site, such as the source, falls.
    for row in site_comparisons[site_comparisons["change"] <= -MIN_REPORTED_DICE_DROP].to_dict("records"):
        before = format_metric_value(row["before"])
        after = format_metric_value(row["after"])
        drop = f"{before} to {after} ({format_count(row['cases'], 'case')})"
        headline = f"At {row['site']}, {row['model']} lowers {row['class']} Dice from {drop}."
        comparison_findings.append(Finding("warning", headline))
    return comparison_findings


def _create_change_finding(row: Any, site_comparisons: pd.DataFrame, *, is_multiclass: bool) -> Finding:
    subject = f"{row['model']}: mean {row['class']} Dice" if is_multiclass else f"{row['model']}: mean Dice"
    before = format_metric_value(row["before"])
    after = format_metric_value(row["after"])
    detail = _format_change_detail(row, site_comparisons)
    is_significant = row["p_holm"] < ALPHA
    # The Wilcoxon test uses ranks, so it supports the sign of the mean only if most cases change with that sign.
    has_majority_sign = row["change"] * (row["rose"] - row["fell"]) > 0
    if is_significant and has_majority_sign:
        if row["change"] > 0:
            return Finding("better", f"{subject} rises from {before} to {after}.", detail)
        return Finding("worse", f"{subject} falls from {before} to {after}.", detail)
    if row["note"]:
        reason = "too few patients to tell"
    elif is_significant:
        reason = "the mean and the cases disagree"
    else:
        reason = "the difference is not significant"
    return Finding("unclear", f"{subject} {after} against {before}; {reason}.", detail)


def _format_change_detail(row: Any, site_comparisons: pd.DataFrame) -> str:
    p_text = format_p_value(row["p_holm"])
    if not p_text.startswith("<"):
        p_text = f"= {p_text}"
    test_result = row["note"] or f"Wilcoxon p {p_text} after Holm's correction"
    change = format_metric_value(row["change"], signed=True)
    detail = (
        f"Against {row['baseline']}: {change} ({_format_interval(row, signed=True)}); "
        f"better in {row['rose']} and worse in {row['fell']} of {format_count(row['cases'], 'case')}; {test_result}."
    )
    is_match = (site_comparisons["model"] == row["model"]) & (site_comparisons["class"] == row["class"])
    site_changes = [
        f"{site_row['site']} {format_metric_value(site_row['change'], signed=True)}"
        for site_row in site_comparisons[is_match].to_dict("records")
    ]
    if site_changes:
        detail += f" By site: {', '.join(site_changes)}."
    return detail


def _format_interval(row: Any, *, signed: bool = False) -> str:
    if math.isnan(row["ci_low"]):
        return "too few patients for an interval"
    low = format_metric_value(row["ci_low"], signed=signed)
    high = format_metric_value(row["ci_high"], signed=signed)
    return f"95% interval {low} to {high}"


def _create_status_warnings(results: Results) -> list[Finding]:
    empty_cases = results.cases[results.cases["status"] != "ok"]
    warnings = []
    for (model, class_name, status), rows in empty_cases.groupby(["model", "class", "status"], sort=False):
        message = _STATUS_MESSAGES[str(status)].format(
            model=model, name=class_name, cases=format_count(len(rows), "case")
        )
        warnings.append(Finding("warning", message))
    return warnings
