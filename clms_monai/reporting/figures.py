"""The figures of an evaluation of masks."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from clms_monai.evaluation.columns import (
    format_metric_title,
    format_metric_value,
    get_metric_columns,
    is_distance_metric,
)
from clms_monai.evaluation.results import Results
from clms_monai.reporting.plotting import (
    BLUE,
    FULL_WIDTH_INCHES,
    GREY,
    ORANGE,
    TEXT_COLOUR,
    create_subplots,
    elide_text,
)

_MAX_CASE_TICK_COUNT = 60
_MAX_VECTOR_ROW_COUNT = 600  # with more rows in the cases table, points are rasterized to keep the files small
_MAX_MODELS_IN_NARROW_AXES = 6
_MAX_HORIZONTAL_TICK_CHARACTERS = 30


def build_figures(results: Results) -> Iterator[tuple[str, str, Figure]]:
    """Yield the name, caption and figure of each plot that applies to `results`."""
    baseline = results.models[0]
    last_model = results.models[-1]
    caption = "Dice of each case, from worst to best."
    if last_model != baseline:
        caption = f"Dice of each case, from “{baseline}” (open) to “{last_model}” (filled), in order of the former."
    yield "cases", caption, _plot_cases(results)
    caption = "A dot is a case, and the bar is the median. An infinite distance is drawn at the top, as a triangle."
    if last_model != baseline:
        caption += " Lines follow each case: blue where it gets better, orange where it gets worse."
    yield "distributions", caption, _plot_distributions(results)
    if len(results.forgetting):
        yield "forgetting", "Mean Dice at each site, by model.", _plot_forgetting(results)


def _pivot_metric(results: Results, class_name: str, metric: str) -> pd.DataFrame:
    """Return `metric` of one class, with one row per case and one column per model."""
    cases = results.cases[results.cases["class"] == class_name]
    return cases.pivot(index="case", columns="model", values=metric)[results.models]


def _plot_cases(results: Results) -> Figure:
    baseline = results.models[0]
    last_model = results.models[-1]
    figure, axes_grid = create_subplots(len(results.classes), 1, 0.4 + 2.7 * len(results.classes))
    rasterized = len(results.cases) > _MAX_VECTOR_ROW_COUNT
    for axes, class_name in zip(axes_grid.flat, results.classes, strict=True):
        dice = _pivot_metric(results, class_name, "dice").sort_values(baseline, kind="stable")
        x = np.arange(len(dice))
        has_case_ticks = len(dice) <= _MAX_CASE_TICK_COUNT
        marker_style = {"s": 26 if has_case_ticks else 8, "rasterized": rasterized, "clip_on": False, "zorder": 3}
        if last_model != baseline:
            colours = np.where(dice[last_model] >= dice[baseline], BLUE, ORANGE)
            line_width = 1.3 if has_case_ticks else 0.5
            axes.vlines(x, dice[baseline], dice[last_model], colours, linewidth=line_width, rasterized=rasterized)
            axes.scatter(x, dice[baseline], facecolor="white", edgecolor=GREY, **marker_style)
            for colour in (BLUE, ORANGE):
                is_selected = colours == colour
                axes.scatter(x[is_selected], dice[last_model][is_selected], color=colour, **marker_style)
        else:
            axes.scatter(x, dice[last_model], color=BLUE, **marker_style)
        axes.set(title=elide_text(class_name, 60), ylabel="Dice", ylim=(-0.02, 1.02), xlim=(-0.7, len(dice) - 0.3))
        if has_case_ticks:
            axes.set_xticks(x, map(elide_text, dice.index), rotation=55, ha="right", rotation_mode="anchor", size=8)
        else:
            axes.set(xticks=[], xlabel=f"{len(dice):,} cases")
    if last_model != baseline:
        labels = [elide_text(baseline), f"{elide_text(last_model)}: same or better", f"{elide_text(last_model)}: worse"]
        figure.legend(axes_grid[0, 0].collections[1:], labels, loc="outside upper right", ncols=3)
    return figure


def _plot_distributions(results: Results) -> Figure:
    metrics = ["dice", *filter(is_distance_metric, get_metric_columns(results.cases))]
    subplots = [(class_name, metric) for class_name in results.classes for metric in metrics]
    column_count = len(metrics) if len(results.models) <= _MAX_MODELS_IN_NARROW_AXES else 1
    figure, axes_grid = create_subplots(len(subplots) // column_count, column_count, 2.9 * len(subplots) / column_count)
    rasterized = len(results.cases) > _MAX_VECTOR_ROW_COUNT
    for axes, (class_name, metric) in zip(axes_grid.flat, subplots, strict=True):
        _draw_slope_graph(axes, _pivot_metric(results, class_name, metric), is_distance_metric(metric), rasterized)
        axes_title = format_metric_title(metric)
        if len(results.classes) > 1:
            axes_title += f", {elide_text(class_name)}"
        axes.set_title(axes_title)
    return figure


def _draw_slope_graph(axes: Axes, table: pd.DataFrame, is_distance_axis: bool, rasterized: bool) -> None:
    """Draw each row of `table` (cases, models) as a line across the models, and each model's median as a bar."""
    values = table.to_numpy()
    case_count, model_count = values.shape
    y_max = 1.12 * values[np.isfinite(values)].max(initial=1e-3) if is_distance_axis else 1
    y = values.clip(max=y_max)
    positions = np.arange(model_count)
    # A case has the same jitter under every model, so the jitter does not change the slopes.
    x = positions + np.random.default_rng(0).uniform(-0.09, 0.09, (case_count, 1))
    alpha = float(np.clip(4 / np.sqrt(case_count), 0.12, 0.7))

    points = np.stack([x, y], axis=2)
    segments = np.stack([points[:, :-1], points[:, 1:]], axis=2).reshape(-1, 2, 2)
    improvements = np.diff(y).ravel()
    if is_distance_axis:
        improvements = -improvements
    colours = np.select([improvements > 0, improvements < 0], [BLUE, ORANGE], GREY).tolist()
    lines = LineCollection(list(segments), colors=colours, linewidths=0.8, alpha=alpha, rasterized=rasterized)
    axes.add_collection(lines)
    for mask, marker, size in ((np.isfinite(values), "o", 9), (np.isinf(values), "^", 40)):
        axes.scatter(
            x[mask], y[mask], size, TEXT_COLOUR, marker=marker, alpha=alpha, lw=0, zorder=3, rasterized=rasterized
        )
    medians = table.median().clip(upper=y_max)
    axes.hlines(medians, positions - 0.2, positions + 0.2, TEXT_COLOUR, linewidth=2, zorder=4)
    _set_model_ticks(axes, list(table.columns))
    axes.set(xlim=(-0.5, model_count - 0.5), ylim=(-0.03 * y_max, 1.04 * y_max))


def _set_model_ticks(axes: Axes, models: list[str]) -> None:
    names = [elide_text(model) for model in models]
    if len(names) * max(map(len, names)) > _MAX_HORIZONTAL_TICK_CHARACTERS:
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right", rotation_mode="anchor")
    else:
        axes.set_xticks(range(len(names)), names)


def _plot_forgetting(results: Results) -> Figure:
    sites = list(results.forgetting["site"].unique())
    width = min(FULL_WIDTH_INCHES, 2.5 + len(results.models))
    figure, axes_grid = create_subplots(len(results.classes), 1, (1 + 0.42 * len(sites)) * len(results.classes), width)
    x_edges = np.arange(len(results.models) + 1) - 0.5
    y_edges = np.arange(len(sites) + 1) - 0.5
    for axes, (class_name, rows) in zip(axes_grid.flat, results.forgetting.groupby("class", sort=False), strict=True):
        dice = rows.pivot(index="site", columns="model", values="dice").loc[sites, results.models].to_numpy()
        axes.pcolormesh(x_edges, y_edges, dice, cmap="Blues", vmin=0, vmax=1, edgecolor="white", linewidth=2)
        for (row, column), value in np.ndenumerate(dice):
            colour = "white" if value > 0.6 else TEXT_COLOUR
            axes.text(column, row, format_metric_value(value), ha="center", va="center", color=colour)
        _set_model_ticks(axes, results.models)
        axes.set_yticks(range(len(sites)), map(elide_text, sites))
        axes.set(title=f"Dice, {elide_text(class_name)}", frame_on=False)
        axes.invert_yaxis()
        axes.grid(False)
    return figure
