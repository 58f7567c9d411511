"""The tables of an evaluation, in a form that Markdown, LaTeX and HTML share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from clms_monai.evaluation.columns import (
    format_count,
    format_metric_title,
    format_metric_value,
    format_p_value,
    get_metric_columns,
    is_distance_metric,
    is_summary_metric,
)
from clms_monai.evaluation.results import Results
from clms_monai.evaluation.statistics import HARD_CASE_DICE_THRESHOLD, MIN_PATIENTS_FOR_INTERVAL

type _ColumnFormatters = dict[str, Callable[[Any], str]]


@dataclass(frozen=True)
class Table:
    """A table of plain-text cells.

    Attributes:
        key_column_count: the number of leading columns that identify a row. The others are numeric.
        note: a paragraph below the table.
        has_notes_column: whether the last column is free text instead of numeric.
    """

    caption: str
    header: list[str]
    rows: list[list[str]]
    key_column_count: int
    note: str = ""
    has_notes_column: bool = False

    @property
    def is_text_column(self) -> list[bool]:
        """For each column, whether it holds text instead of numbers."""
        is_text = [index < self.key_column_count for index in range(len(self.header))]
        if self.has_notes_column:
            is_text[-1] = True
        return is_text


def build_tables(results: Results) -> dict[str, Table]:
    """Return the tables that apply to `results`, by name."""
    tables = {"summary": _build_summary_table(results)}
    if len(results.models) > 1:
        tables["comparisons"] = _build_comparison_table(results)
        tables["difficulty"] = _build_difficulty_table(results)
    if len(results.forgetting):
        tables["forgetting"] = _build_forgetting_table(results)
    tables["metrics"] = _build_metric_table(results)
    tables["cases"] = _build_case_table(results)
    return tables


def format_mean_cell(row: Any) -> str:
    """Format the mean and the confidence interval of a row of `Results.summary`."""
    text = format_estimate(row, "mean", row["metric"])
    if row["infinite"] and not math.isnan(row["mean_of_finite"]):
        finite_count = row["cases"] - row["infinite"] - row["undefined"]
        text += f" (other {finite_count}: {format_metric_value(row['mean_of_finite'], row['metric'])})"
    return text


def format_estimate(row: Any, column: str, metric: str = "dice", *, signed: bool = False) -> str:
    """Format `row[column]`, with its confidence interval if there is one."""
    estimate, low, high = (
        format_metric_value(row[name], metric, signed=signed) for name in (column, "ci_low", "ci_high")
    )
    return estimate if math.isnan(row["ci_low"]) else f"{estimate} [{low}, {high}]"


def _get_varying_columns(results: Results, columns: tuple[str, ...] = ("site", "class")) -> list[str]:
    """Return those `columns` of the cases table that have more than one value."""
    return [column for column in columns if results.cases[column].nunique() > 1]


def _format_table(
    caption: str, frame: pd.DataFrame, key_columns: list[str], formatters: _ColumnFormatters, note: str
) -> Table:
    """Return one row per row of `frame`: its `key_columns`, then one cell per formatter."""
    header = [column.replace("_", " ").capitalize().replace("dice", "Dice") for column in key_columns]
    rows = []
    for row in frame.to_dict("records"):
        key_cells = [format_metric_title(row[column]) if column == "metric" else row[column] for column in key_columns]
        rows.append(key_cells + [format_cell(row) for format_cell in formatters.values()])
    return Table(caption, [*header, *formatters], rows, len(key_columns), note)


def _build_summary_table(results: Results) -> Table:
    key_columns = [*_get_varying_columns(results), "model"]
    metrics = list(filter(is_summary_metric, get_metric_columns(results.cases)))
    rows = []
    for keys, group in results.summary.groupby(key_columns, sort=False):
        rows_by_metric = {row["metric"]: row for row in group.to_dict("records")}
        case_count = rows_by_metric["dice"]["cases"]
        empty_count = sum(row["infinite"] for metric, row in rows_by_metric.items() if metric.startswith("asd_"))
        means = [format_mean_cell(rows_by_metric[metric]) for metric in metrics]
        rows.append([*keys, str(case_count), str(empty_count), *means])
    note = "Mean over cases [95% interval, by bootstrap over patients]."
    if (results.summary["patients"] < MIN_PATIENTS_FOR_INTERVAL).any():
        note += f" There is no interval for fewer than {MIN_PATIENTS_FOR_INTERVAL} patients."
    if results.summary["infinite"].any():
        note += " Where one mask is empty, Dice is 0 and distances are infinite, and so is their mean."
    header = [*map(str.capitalize, key_columns), "Cases", "One mask empty", *map(format_metric_title, metrics)]
    return Table("Main results", header, rows, len(key_columns), note)


def _build_metric_table(results: Results) -> Table:
    summary = results.summary[results.summary["site"] == results.overall_site]
    metric_indices = {metric: index for index, metric in enumerate(get_metric_columns(results.cases))}
    summary = summary.sort_values("metric", key=lambda metrics: metrics.map(metric_indices), kind="stable")
    formatters: _ColumnFormatters = {
        "Cases with a value": lambda row: str(row["cases"] - row["undefined"]),
        "Mean [95% interval]": format_mean_cell,
        "SD": lambda row: format_metric_value(row["sd"], row["metric"]),
        "Median": lambda row: format_metric_value(row["median"], row["metric"]),
    }
    key_columns = ["metric", *_get_varying_columns(results, ("class",)), "model"]
    note = "Distances are undefined where both masks are empty, and sensitivity where the label is."
    if "slice_dice_2d" in metric_indices:
        note += " 2D slice Dice averages the slices that hold the structure; it is not the Dice of the volume."
    return _format_table("Every metric", summary, key_columns, formatters, note)


def _create_change_formatters(get_metric: Callable[[Any], str]) -> _ColumnFormatters:
    return {
        "Before": lambda row: format_metric_value(row["before"], get_metric(row)),
        "After": lambda row: format_metric_value(row["after"], get_metric(row)),
        "Change [95% interval]": lambda row: format_estimate(row, "change", get_metric(row), signed=True),
    }


def _build_comparison_table(results: Results) -> Table:
    is_included = results.comparisons["metric"].map(lambda metric: metric == "dice" or is_distance_metric(metric))
    comparisons = results.comparisons[is_included]
    formatters = {
        "Patients": lambda row: str(row["patients"]),
        **_create_change_formatters(lambda row: row["metric"]),
        "p": lambda row: "too few" if math.isnan(row["p"]) else format_p_value(row["p"]),
        "p (Holm)": lambda row: format_p_value(row["p_holm"]),
    }
    key_columns = [*_get_varying_columns(results), "metric"]
    sentences = []
    if comparisons["baseline"].nunique() > 1:
        key_columns.append("baseline")
    else:
        sentences.append(f"Before: {results.models[0]}.")
    key_columns.append("model")
    sentences.append("Two-sided Wilcoxon signed-rank tests on each patient's mean change.")
    sentences.append("Holm's correction runs over the models and classes of one metric at one site.")
    if (comparisons[["before", "after"]] == math.inf).all(axis=1).any():
        sentences.append("A distance that is infinite under both models counts as no change.")
    sentences += [f"Some rows have {note}." for note in comparisons["note"].unique() if note]
    return _format_table("Paired comparisons", comparisons, key_columns, formatters, " ".join(sentences))


def _build_difficulty_table(results: Results) -> Table:
    difficulty = results.difficulty[results.difficulty["site"] == results.overall_site]
    formatters = {"Cases": lambda row: str(row["cases"]), **_create_change_formatters(lambda _: "dice")}
    key_columns = [*_get_varying_columns(results, ("class",)), "model", "baseline_dice"]
    note = (
        f"Cases are split by the Dice of {results.models[0]} at {HARD_CASE_DICE_THRESHOLD}. Cases chosen for a low "
        "score tend to rise under any change (regression to the mean), so the split is not tested."
    )
    return _format_table("Dice of hard and easy cases", difficulty, key_columns, formatters, note)


def _build_forgetting_table(results: Results) -> Table:
    key_columns = _get_varying_columns(results)
    rows = []
    for keys, group in results.forgetting.groupby(key_columns, sort=False):
        cells = list(keys)
        for dice, forgetting in zip(group["dice"], group["forgetting"], strict=True):
            cell = format_metric_value(dice)
            if not math.isnan(forgetting):
                change = 0 - forgetting  # negation would turn 0.0 into -0.0
                cell += f" ({format_metric_value(change, signed=True)})"
            cells.append(cell)
        rows.append(cells)
    stages = results.forgetting.drop_duplicates("model")
    note = f"Mean Dice at {format_count(results.cases['site'].nunique(), 'site')}."
    if stages["stage"].any():
        history = (f"{row.model}: {row.stage.replace('>', '→')}" for row in stages.itertuples() if row.stage)
        note += f" In brackets, the change since the stage that learned the site. Sites seen by {'; '.join(history)}."
    header = [*map(str.capitalize, key_columns), *results.models]
    return Table("Forgetting", header, rows, len(key_columns), note)


def _build_case_table(results: Results) -> Table:
    """Return one row per case and class, by increasing Dice of the last model.

    The columns are every model's Dice, the distances of the first and last models, and the last model's size errors.
    """
    key_columns = ["case", *_get_varying_columns(results)]
    metrics = get_metric_columns(results.cases)
    baseline = results.models[0]
    last_model = results.models[-1]
    scores = results.cases.pivot(index=key_columns, columns="model", values=metrics)
    scores = scores.sort_values(("dice", last_model), kind="stable")
    columns = {key.capitalize(): list(scores.index.get_level_values(key)) for key in key_columns}

    def add_column(metric: str, model: str) -> None:
        heading = format_metric_title(metric) if baseline == last_model else f"{format_metric_title(metric)}\n{model}"
        columns[heading] = [
            format_metric_value(value, metric, signed="_error_" in metric) for value in scores[metric, model]
        ]

    for model in results.models:
        add_column("dice", model)
    if baseline != last_model:
        heading = "Change\nin Dice" if len(results.models) == 2 else "Change\nlast − first"
        changes = scores["dice", last_model] - scores["dice", baseline]
        columns[heading] = [format_metric_value(change, signed=True) for change in changes]
    for metric in filter(is_distance_metric, metrics):
        add_column(metric, baseline)
        add_column(metric, last_model)
    for metric in metrics:
        if "_error_" in metric and not metric.endswith("_percent"):
            add_column(metric, last_model)
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    note = "∞: one mask is empty. –: undefined. cases.csv has every metric."
    return Table("Cases", list(columns), rows, len(key_columns), note)
