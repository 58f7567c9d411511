"""Rendering of the label-free report of `adapt`, and of the demo's comparison figure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from PIL import Image

from clms_monai.evaluation.columns import format_metric_value
from clms_monai.io import atomic_path
from clms_monai.reporting import drawing, plotting
from clms_monai.reporting.adaptation import AdaptationExample, AdaptationRecord
from clms_monai.reporting.pages import write_page
from clms_monai.reporting.plotting import BLUE, GREY, ORANGE, TEXT_COLOUR, elide_text
from clms_monai.reporting.tables import Table

_PANEL_TITLES = ("Scan", "Canonical image", "Before adaptation", "After adaptation")
_MAX_POINTS_PER_CURVE = 400
_MAX_COLUMN_COUNT = 3


@dataclass(frozen=True)
class _Panel:
    title: str
    image: Image.Image
    overlay: Image.Image | None = None


def write_report(path: Path, record: AdaptationRecord) -> None:
    """Write the HTML page of `record` to `path`."""
    figure_uris = {}
    with plotting.use_report_style():
        for name, figure in {"losses": _plot_losses(record), "candidates": _plot_candidates(record)}.items():
            if figure is not None:
                figure_uris[name] = plotting.encode_svg_uri(plotting.render_figure(figure, "svg"))
    write_page(
        path,
        "adaptation.html",
        record=record,
        figures=figure_uris,
        candidates=_build_candidate_table(record),
        review=_build_review_table(record),
        examples=[_create_example_context(example) for example in record.examples],
        classes={name: drawing.get_overlay_colour(index) for index, name in enumerate(record.classes, start=1)},
    )


def write_comparison(
    path: Path, example: AdaptationExample, label: np.ndarray | None, title: str | None, panel_titles: Sequence[str]
) -> None:
    """Write the panels of `example` as a PNG. With a `label` (H, W), the masks show their agreement with it."""
    panels = _render_panels(example, panel_titles, label)
    width, height = panels[0].image.size
    margin_inches = 0.4
    if title is not None:
        margin_inches += 0.3
    if label is not None:
        margin_inches += 0.3
    with plotting.use_report_style():
        figure, axes_grid = plotting.create_subplots(
            1, len(panels), 2.9 * height / width + margin_inches, 3 * len(panels)
        )
        for axes, panel in zip(axes_grid.flat, panels, strict=True):
            axes.imshow(np.asarray(panel.image.convert("RGBA")))
            if panel.overlay is not None:
                axes.imshow(np.asarray(panel.overlay.convert("RGBA")))
            axes.set_title(panel.title, size=11)
            axes.set_axis_off()
        if title is not None:
            figure.suptitle(title, size=13)
        if label is not None:
            is_multiclass = max(np.max(mask) for mask in (label, example.before, example.after)) > 1
            legend = drawing.get_agreement_legend(is_multiclass)
            handles = [Patch(facecolor=colour, edgecolor=GREY, label=name) for name, colour in legend.items()]
            figure.legend(handles=handles, loc="outside lower right", ncols=len(handles))
        with atomic_path(path) as temporary_path:
            temporary_path.write_bytes(plotting.render_figure(figure, "png"))


def _render_panels(example: AdaptationExample, titles: Sequence[str], label: np.ndarray | None = None) -> list[_Panel]:
    scan_title, canonical_title, before_title, after_title = titles
    size = drawing.compute_display_size(example.scan.shape, example.spacing)
    scan_image = drawing.render_slice(example.scan, size)
    panels = [_Panel(scan_title, scan_image)]
    if example.canonical is not None:
        panels.append(_Panel(canonical_title, drawing.render_slice(example.canonical, size)))
    for title, mask in ((before_title, example.before), (after_title, example.after)):
        if label is None:
            overlay = drawing.render_class_overlay(mask, scan_image)
        else:
            overlay = drawing.render_agreement_overlay(mask, label, scan_image)
        panels.append(_Panel(title, scan_image, overlay))
    return panels


def _create_example_context(example: AdaptationExample) -> dict[str, Any]:
    """Return the template variables of `example`."""
    panels = _render_panels(example, _PANEL_TITLES)
    encoded_panels = []
    for panel in panels:
        overlay_uri = None if panel.overlay is None else drawing.encode_image_uri(panel.overlay)
        encoded_panels.append((panel.title, drawing.encode_image_uri(panel.image), overlay_uri))
    return {
        "case": example.case,
        "quality": None if example.quality is None else _format_score(example.quality),
        "size": panels[0].image.size,
        "panels": encoded_panels,
    }


def _format_score(value: float | None) -> str:
    return format_metric_value(math.nan if value is None else float(value))


def _build_review_table(record: AdaptationRecord) -> Table:
    rows = []
    for rank, row in enumerate(record.review, start=1):
        rows.append([str(rank), str(row["case"]), _format_score(row["quality"])])
    return Table("Cases to review first", ["Rank", "Case", "Quality"], rows, key_column_count=2)


def _build_candidate_table(record: AdaptationRecord) -> Table:
    keys = dict.fromkeys(key for candidate in record.candidates for key in candidate)
    score_keys = ["score", *(key for key in keys if key not in ("name", "step", "score"))]
    header = ["Candidate", "Kept", "Step", *(key.replace("_", " ").capitalize() for key in score_keys)]
    rows = []
    for candidate in record.candidates:
        status = "kept" if candidate["name"] == record.selected_name else ""
        scores = [_format_score(candidate.get(key)) for key in score_keys]
        rows.append([candidate["name"], status, str(candidate["step"]), *scores])
    return Table("Candidates", header, rows, key_column_count=2)


def _plot_candidates(record: AdaptationRecord) -> Figure | None:
    if not record.candidates:
        return None
    names = [candidate["name"] for candidate in record.candidates]
    scores = np.array([candidate["score"] for candidate in record.candidates], dtype=float)
    figure, axes_grid = plotting.create_subplots(1, 1, 2.8)
    axes = axes_grid[0, 0]
    axes.scatter(range(len(names)), scores, color=BLUE, zorder=3)
    if record.selected_name in names:
        index = names.index(record.selected_name)
        point = (index, scores[index])
        axes.scatter(*point, s=170, facecolor="none", edgecolor=ORANGE, linewidth=2)
        axes.annotate("kept", point, (0, 11), textcoords="offset points", ha="center", color=TEXT_COLOUR)
    axes.set_xticks(range(len(names)), map(elide_text, names), rotation=30, ha="right", rotation_mode="anchor")
    axes.set(ylabel="Score", xlim=(-0.6, len(names) - 0.4), ymargin=0.2)
    return figure


def _plot_losses(record: AdaptationRecord) -> Figure | None:
    """Plot each loss term of each stage on its own axes, because their scales differ."""
    if not record.losses:
        return None
    curves = []
    for stage, rows in pd.DataFrame(record.losses).set_index("step").groupby("stage", sort=False):
        for term, values in rows.drop(columns="stage").items():
            if values.notna().any():
                curves.append((f"{stage}: {term}", values.dropna().astype(float)))
    if not curves:
        return None
    column_count = min(_MAX_COLUMN_COUNT, len(curves))
    row_count = math.ceil(len(curves) / column_count)
    figure, axes_grid = plotting.create_subplots(row_count, column_count, 2.1 * row_count)
    for axes, (name, values) in zip(axes_grid.flat, curves, strict=False):
        stride = math.ceil(len(values) / _MAX_POINTS_PER_CURVE)
        running_mean = values.rolling(max(1, len(values) // 20), center=True, min_periods=1).mean()
        axes.plot(values.iloc[::stride], color=GREY, alpha=0.6, linewidth=0.7)
        axes.plot(running_mean.iloc[::stride], color=BLUE, marker="." if len(values) < 20 else "")
        axes.set(title=elide_text(name, 40), xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    for axes in axes_grid.flat[len(curves) :]:
        axes.remove()
    return figure
