"""The ROC figure of an evaluation of diagnoses."""

import math
from collections.abc import Iterator
from itertools import cycle, product

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clms_monai.evaluation.columns import format_metric_value
from clms_monai.evaluation.diagnoses import Diagnoses
from clms_monai.evaluation.roc import compute_roc_curve
from clms_monai.reporting.plotting import BLUE, GREY, ORANGE, TEXT_COLOUR, create_subplots, elide_text

_MAX_COLUMN_COUNT = 3


def build_roc_figures(diagnoses: Diagnoses | None) -> Iterator[tuple[str, str, Figure]]:
    """Yield the name, caption and figure of the ROC plot, unless there are no diagnoses."""
    if not diagnoses or not diagnoses.groups:
        return
    site_count = len(diagnoses.groups)
    row_count = math.ceil(site_count / _MAX_COLUMN_COUNT)
    figure, axes_grid = create_subplots(row_count, min(_MAX_COLUMN_COUNT, site_count), 3.8 * row_count)
    for axes, (site, cases) in zip(axes_grid.flat, diagnoses.groups.items(), strict=False):
        summary = diagnoses.summary[diagnoses.summary["site"] == site].set_index("model")
        _draw_roc_curves(axes, cases, summary)
        axes.set(title=elide_text(site), xlabel="1 − specificity", ylabel="Sensitivity", aspect="equal")
    for axes in axes_grid.flat[site_count:]:
        axes.remove()
    yield "roc", "ROC curves for Plus disease. A dot is the threshold that was fixed at the source.", figure


def _draw_roc_curves(axes: Axes, cases: pd.DataFrame, summary: pd.DataFrame) -> None:
    """Draw one curve and operating point per model, from one site's `cases` and `summary` (indexed by model)."""
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle=":")
    cases_by_model = cases.groupby("model", sort=False)
    colours = [BLUE, ORANGE, TEXT_COLOUR]
    if len(cases_by_model) > 1:
        colours.insert(0, GREY)  # the baseline
    styles = cycle(product(("-", "--", "-."), colours))
    lines = []
    labels = []
    for (model, rows), (line_style, colour) in zip(cases_by_model, styles, strict=False):
        sensitivity, specificity, _ = compute_roc_curve(rows["plus"].to_numpy(bool), rows["probability"].to_numpy())
        metrics = summary.loc[model]
        lines += axes.plot(1 - specificity, sensitivity, color=colour, linestyle=line_style)
        labels.append(f"{elide_text(model)}: AUC {format_metric_value(metrics['auc'])}")
        axes.plot(1 - metrics["specificity"], metrics["sensitivity"], "o", color=colour)
    axes.legend(lines, labels, loc="lower right")
