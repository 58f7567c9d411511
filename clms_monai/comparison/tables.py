"""The comparison's tables as text, built once for the terminal, Markdown, LaTeX and HTML."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from clms_monai.comparison.experiment import UNADAPTED
from clms_monai.comparison.results import ALL, TEST, Comparison
from clms_monai.evaluation.columns import format_metric_title, format_metric_value, format_p_value
from clms_monai.evaluation.statistics import MIN_PATIENTS_FOR_INTERVAL
from clms_monai.reporting.tables import Table, format_mean_cell

_ESTIMATE_DEFAULTS = {
    "ci_low": math.nan,
    "ci_high": math.nan,
    "infinite": 0,
    "undefined": 0,
    "mean_of_finite": math.nan,
}


def create_main_table(comparison: Comparison) -> Table:
    keys = ["site", "split"]
    if len(comparison.classes) > 1:
        keys.append("class")
    return create_results_table(comparison, comparison.table, keys, format_explanation(comparison))


def create_results_table(comparison: Comparison, rows: pd.DataFrame, keys: list[str], note: str = "") -> Table:
    """Return `rows` of `comparison.table` as text, with the columns `keys` before the method."""
    keys = [*keys, "method", "supervision"]
    formatters: dict[str, Callable[[Any], str]] = {"Cases": lambda row: _format_integer(row["cases"])}
    for metric in ("dice", *(name for name in comparison.distance_metrics if rows[name].notna().any())):
        formatters[format_metric_title(metric)] = partial(_format_estimate, metric=metric)
    formatters["Source Dice"] = lambda row: format_metric_value(row["source_dice"])
    formatters["p (Holm)"] = _format_p_value
    formatters["Minutes"] = lambda row: _format_minutes(row["minutes"])
    has_notes_column = bool(rows["note"].any())
    if has_notes_column:
        formatters["Note"] = lambda row: row["note"]
    body = []
    for row in rows.to_dict("records"):
        key_cells = [row[key] for key in keys]
        body.append(key_cells + [format_cell(row) for format_cell in formatters.values()])
    return Table(
        "Comparison of methods", [*map(str.capitalize, keys), *formatters], body, len(keys), note, has_notes_column
    )


def create_runs_table(comparison: Comparison) -> Table:
    rows = [
        [row.site, row.method, row.status, str(row.seed), _format_minutes(row.minutes), row.outcome]
        for row in comparison.runs.itertuples()
    ]
    return Table("Runs", ["Site", "Method", "Status", "Seed", "Minutes", "Outcome"], rows, 3, has_notes_column=True)


def format_explanation(comparison: Comparison) -> str:
    table = comparison.table
    sentences = ["Mean over cases [95% interval, by bootstrap over patients]."]
    if (table["seeds"] > 1).any():
        sentences.append(f"Each case's score is its mean over up to {table['seeds'].max()} seeds.")
    if (table["patients"] < MIN_PATIENTS_FOR_INTERVAL).any():
        sentences.append(f"There is no interval for fewer than {MIN_PATIENTS_FOR_INTERVAL} patients.")
    if any(table[f"{name}_infinite"].any() for name in comparison.distance_metrics):
        sentences.append("Where one mask is empty, ASD is infinite, and so is its mean.")
    if {ALL, TEST} <= set(table["split"]):
        sentences.append(
            f"The split “{ALL}” includes the scans adapted to; methods that use labels or tags are only in “{TEST}”."
        )
    if table["source_dice"].notna().any():
        sentences.append("Source Dice is on the source's test cases, under the newest weights alone.")
    else:
        sentences.append("Source Dice needs labelled test cases of the source site, in data or source_data.")
    return " ".join(sentences + _describe_tests(comparison))


def _describe_tests(comparison: Comparison) -> list[str]:
    table = comparison.table
    reference = comparison.reference
    used_references = set(table["against"].dropna())
    if not used_references:
        return []
    against = reference
    if used_references == {UNADAPTED} and reference != UNADAPTED:
        against = f"the unadapted model, since {reference} has no result here"
    elif len(used_references) > 1:
        against = f"{reference}, or the unadapted model where that has no result"
    return [
        f"p: two-sided Wilcoxon signed-rank test of each patient's Dice against {against}, "
        "with Holm's correction within a site and split.",
        *(f"Some rows have {caveat}." for caveat in table["test_note"].dropna().unique() if caveat),
    ]


def _format_estimate(row: Any, metric: str) -> str:
    if math.isnan(row[metric]):
        return format_metric_value(math.nan)
    parts = {part: row.get(f"{metric}_{part}", default) for part, default in _ESTIMATE_DEFAULTS.items()}
    counts = {name: int(parts[name]) for name in ("infinite", "undefined")}
    return format_mean_cell(parts | counts | {"mean": row[metric], "metric": metric, "cases": int(row["cases"])})


def _format_p_value(row: Any) -> str:
    return "too few" if pd.notna(row["against"]) and math.isnan(row["dice_p"]) else format_p_value(row["dice_p_holm"])


def _format_integer(value: float) -> str:
    return format_metric_value(value) if math.isnan(value) else str(int(value))


def _format_minutes(value: float) -> str:
    return format_metric_value(value) if math.isnan(value) else f"{value:.2f}"
