"""The HTML report of a comparison."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from clms_monai.comparison.experiment import UNADAPTED
from clms_monai.comparison.results import ALL, Comparison
from clms_monai.comparison.run import DONE
from clms_monai.comparison.tables import create_results_table, create_runs_table, format_explanation
from clms_monai.evaluation.columns import format_count, format_metric_value, format_p_value
from clms_monai.reporting import plotting
from clms_monai.reporting.pages import write_page
from clms_monai.reporting.plotting import BLUE, GREY, ORANGE, elide_text
from clms_monai.reporting.summary import Finding
from clms_monai.reporting.tables import Table


@dataclass(frozen=True)
class Section:
    """One site's results on one set of cases."""

    heading: str
    table: Table
    plot_uri: str | None


def write_report(directory: Path, comparison: Comparison, description: str) -> None:
    """Write `report.html` to `directory`, with a section for each site and split."""
    sections = []
    findings = []
    keys = ["class"] if len(comparison.classes) > 1 else []
    for site, site_rows in comparison.table.groupby("site", sort=False):
        for index, (split, rows) in enumerate(site_rows.groupby("split", sort=False)):
            # The last class is the only one, or the mean of all.
            scored_rows = rows[(rows["class"] == comparison.classes[-1]) & rows["dice"].notna()]
            heading = f"{site}, {'all cases' if split == ALL else 'test cases'}"
            plot_uri = _render_dice_plot(scored_rows) if len(scored_rows) else None
            # A column of notes would exceed the page width, so they are listed below the table.
            notes = dict.fromkeys(f"{row.method}, {row.note}" for row in rows.itertuples() if row.note)
            table = create_results_table(comparison, rows.assign(note=""), keys, " · ".join(notes))
            sections.append(Section(heading, table, plot_uri))
            if index == 0 and (scored_rows["method"] != UNADAPTED).any():
                findings.append(_describe_best_method(heading, scored_rows))
    unfinished = comparison.runs[comparison.runs["status"] != DONE]
    for (method, status), runs in unfinished.groupby(["method", "status"], sort=False):
        findings.append(
            Finding("warning", f"{method}: {status} in {format_count(len(runs), 'run')}.", runs["outcome"].iloc[0])
        )
    counts = {"method": comparison.runs["method"], "site": comparison.table["site"], "seed": comparison.runs["seed"]}
    write_page(
        directory / "report.html",
        "comparison.html",
        package="clms_monai.comparison",
        scope=" · ".join(format_count(values.nunique(), noun) for noun, values in counts.items()),
        description=description,
        findings=findings,
        sections=sections,
        explanation=format_explanation(comparison),
        runs=create_runs_table(comparison),
    )


def _describe_best_method(heading: str, scored_rows: pd.DataFrame) -> Finding:
    best = scored_rows.loc[scored_rows["dice"].idxmax()]
    others = scored_rows[scored_rows["method"] != best["method"]].sort_values("dice", ascending=False, kind="stable")
    compared_rows = others[(np.arange(len(others)) == 0) | (others["method"] == UNADAPTED)]
    detail = "".join(f"{row.method}: {format_metric_value(row.dice)}. " for row in compared_rows.itertuples())
    if pd.notna(best["against"]):
        test = best["test_note"] or f"p (Holm) {format_p_value(best['dice_p_holm'])}"
        detail += f"Against {best['against']}: {format_metric_value(best['dice_change'], signed=True)}; {test}."
    headline = f"{heading}: {best['method']} has the highest mean Dice, {format_metric_value(best['dice'])}."
    return Finding("plain", headline, detail.strip())


def _render_dice_plot(scored_rows: pd.DataFrame) -> str:
    """Return the plot of `_plot_dice` as an SVG data URI."""
    with plotting.use_report_style():
        return plotting.encode_svg_uri(plotting.render_figure(_plot_dice(scored_rows), "svg"))


def _plot_dice(scored_rows: pd.DataFrame) -> Figure:
    """Plot each method's Dice at the target in descending order, and its Dice at the source in a second panel."""
    rows = scored_rows.sort_values("dice", ascending=False, kind="stable")
    metrics = {"dice": "Target Dice", "source_dice": "Source Dice afterwards"}
    metrics = {metric: name for metric, name in metrics.items() if rows[metric].notna().any()}
    figure, (all_axes,) = plotting.create_subplots(1, len(metrics), 0.7 + 0.25 * len(rows))
    positions = np.arange(len(rows))
    is_unadapted = rows["method"] == UNADAPTED
    colours = np.select([is_unadapted, rows["supervision"] == "none"], [GREY, BLUE], ORANGE).tolist()
    for axes, (metric, name) in zip(all_axes, metrics.items(), strict=True):
        axes.vlines(rows[metric][is_unadapted], -0.6, len(rows) - 0.4, GREY, linestyle="dashed", linewidth=0.8)
        axes.hlines(positions, rows[f"{metric}_ci_low"], rows[f"{metric}_ci_high"], colours, linewidth=1.5)
        axes.scatter(rows[metric], positions, 30, colours, zorder=3, clip_on=False)
        axes.set(title=name, xlim=(0, 1), ylim=(len(rows) - 0.4, -0.6))
        axes.set_yticks(positions, [elide_text(method, 32) if axes is all_axes[0] else "" for method in rows["method"]])
    return figure
