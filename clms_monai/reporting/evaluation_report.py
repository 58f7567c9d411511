"""The HTML report of an evaluation, and its figures as SVG and PDF files."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from clms_monai.evaluation.columns import format_count, format_metric_value
from clms_monai.evaluation.diagnoses import Diagnoses
from clms_monai.evaluation.metrics import VolumeMetrics
from clms_monai.evaluation.results import Results
from clms_monai.evaluation.statistics import BOOTSTRAP_SAMPLE_COUNT
from clms_monai.evaluation.study import Study
from clms_monai.io import read_case
from clms_monai.reporting import drawing, plotting
from clms_monai.reporting.figures import build_figures
from clms_monai.reporting.pages import write_page
from clms_monai.reporting.roc_figure import build_roc_figures
from clms_monai.reporting.summary import MIN_REPORTED_DICE_DROP, Finding
from clms_monai.reporting.tables import Table
from clms_monai.reporting.viewer import SliceStack, build_slice_stack


@dataclass(frozen=True)
class ViewerCase:
    """A case in the slice viewer, with the `reason` for its selection and the (title, subtitle) of each panel."""

    case_id: str
    reason: str
    panel_titles: list[tuple[str, str]]
    stack: SliceStack


def write_report(
    output_directory: Path,
    tables: dict[str, Table],
    findings: list[Finding],
    diagnoses: Diagnoses | None,
    masks: tuple[Results, Study, VolumeMetrics] | None,
) -> None:
    """Write `report.html` and `figures/` for `diagnoses`, `masks` or both."""
    results = masks[0] if masks else None
    figures = _write_figures(output_directory / "figures", diagnoses, results)
    cases = pd.concat(evaluation.cases for evaluation in (results, diagnoses) if evaluation)
    has_patient_ids = (cases["patient"] != cases["case"]).any()
    write_page(
        output_directory / "report.html",
        "evaluation.html",
        scope=_format_scope(cases, has_patient_ids),
        models=list(cases["model"].unique()),
        findings=findings,
        tables=tables,
        has_patient_ids=has_patient_ids,
        figures=figures,
        **(_create_mask_context(*masks) if masks else {"classes": {}}),
    )


def _write_figures(directory: Path, diagnoses: Diagnoses | None, results: Results | None) -> dict[str, dict[str, str]]:
    """Write each figure to `directory`, and return its caption and data URI by name."""
    directory.mkdir()
    figures = {}
    mask_figures = build_figures(results) if results else ()
    with plotting.use_report_style():
        for name, caption, figure in chain(build_roc_figures(diagnoses), mask_figures):
            svg = plotting.render_figure(figure, "svg")
            (directory / f"{name}.svg").write_bytes(svg)
            (directory / f"{name}.pdf").write_bytes(plotting.render_figure(figure, "pdf"))
            figures[name] = {"caption": caption, "uri": plotting.encode_svg_uri(svg)}
    return figures


def _format_scope(cases: pd.DataFrame, has_patient_ids: bool) -> str:
    parts = [format_count(cases["case"].nunique(), "case")]
    if has_patient_ids:
        parts.append(format_count(cases["patient"].nunique(), "patient"))
    sites = [site for site in cases["site"].unique() if site]
    if sites:
        parts.append(", ".join(sites))
    return " · ".join(parts)


def _create_mask_context(results: Results, study: Study, metrics: VolumeMetrics) -> dict[str, Any]:
    """Return the template variables of the sections on masks."""
    dice = results.cases.groupby(["case", "model"])["dice"].mean().unstack()[results.models]
    viewer_cases = [
        _build_viewer_case(study, case_id, reason, dice.loc[case_id])
        for case_id, reason in _select_viewer_cases(dice, results.cases).items()
    ]
    tolerances = {"mm": metrics.surface_tolerance_mm, "px": metrics.surface_tolerance_px}
    return {
        "classes": {name: drawing.get_overlay_colour(index) for index, name in study.classes.items()},
        "agreement_legend": drawing.get_agreement_legend(len(study.classes) > 1),
        "viewer_cases": viewer_cases,
        "tolerances": [f"{size:g} {unit}" for unit, size in tolerances.items() if f"asd_{unit}" in results.cases],
        "metrics": metrics,
        "bootstrap_sample_count": f"{BOOTSTRAP_SAMPLE_COUNT:,}",
    }


def _select_viewer_cases(dice: pd.DataFrame, cases: pd.DataFrame) -> dict[str, str]:
    """Select cases by the last model's Dice, and return the reason for each by case id.

    Args:
        dice: one row per case and one column per model.
        cases: the cases table.
    """
    has_foreground = dice.index.isin(cases["case"][cases["status"] != "both empty"])
    if has_foreground.any():
        dice = dice[has_foreground]
    ranked_ids = dice.iloc[:, -1].sort_values(kind="stable").index
    ids_by_reason = {"worst": ranked_ids[0], "median": ranked_ids[(len(ranked_ids) - 1) // 2], "best": ranked_ids[-1]}
    dice_drop = dice.iloc[:, 0] - dice.iloc[:, -1]
    if dice_drop.max() >= MIN_REPORTED_DICE_DROP:
        ids_by_reason["largest drop"] = dice_drop.idxmax()
    reasons_by_id: dict[str, list[str]] = {}
    for reason, case_id in ids_by_reason.items():
        reasons_by_id.setdefault(case_id, []).append(reason)
    return {case_id: ", ".join(reasons).capitalize() for case_id, reasons in reasons_by_id.items()}


def _build_viewer_case(study: Study, case_id: str, reason: str, dice_by_model: pd.Series) -> ViewerCase:
    case = study.cases[case_id]
    scan = read_case(case)
    predictions = [study.read_display_prediction(model, case, scan) for model in study.models]
    metric_title = "Dice" if len(study.classes) == 1 else "mean Dice"
    panel_titles = [("Label", "")]
    panel_titles += [
        (str(model), f"{metric_title} {format_metric_value(dice)}") for model, dice in dice_by_model.items()
    ]
    stack = build_slice_stack(scan, study.read_display_label(case, scan), predictions, study.plane)
    return ViewerCase(case_id, reason, panel_titles, stack)
