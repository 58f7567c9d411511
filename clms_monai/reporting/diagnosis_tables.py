"""The report's tables and findings on Plus disease."""

from typing import Any

import pandas as pd

from clms_monai.evaluation.columns import format_count, format_metric_value, format_p_value
from clms_monai.evaluation.diagnoses import Diagnoses
from clms_monai.evaluation.statistics import ALPHA, MIN_PATIENTS_FOR_INTERVAL
from clms_monai.reporting.summary import Finding, FindingCategory
from clms_monai.reporting.tables import Table, format_estimate

_METRIC_TITLES = {
    "weighted_f1": "Weighted F1",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "sensitivity_at_95_specificity": "Sensitivity\nat 95% specificity",
    "specificity_at_95_sensitivity": "Specificity\nat 95% sensitivity",
}


def create_diagnosis_findings(diagnoses: Diagnoses) -> list[Finding]:
    """Return one finding per pair of models, or per model if there is only one, over all cases."""
    overall_site = next(iter(diagnoses.groups), None)
    if len(diagnoses.comparisons):
        rows = [row for row in diagnoses.comparisons.to_dict("records") if row["site"] == overall_site]
        return [_create_comparison_finding(row) for row in rows]
    rows = [row for row in diagnoses.summary.to_dict("records") if row["site"] == overall_site]
    return [Finding("plain", f"{row['model']}: Plus AUC {format_estimate(row, 'auc')}.") for row in rows]


def build_diagnosis_tables(diagnoses: Diagnoses) -> dict[str, Table]:
    """Return the tables that have rows, by name."""
    tables = {
        "plus": _build_summary_table(diagnoses.summary),
        "plus_comparisons": _build_comparison_table(diagnoses.comparisons),
    }
    return {name: table for name, table in tables.items() if table.rows}


def _build_summary_table(summary: pd.DataFrame) -> Table:
    rows = []
    for row in summary.to_dict("records"):
        cells = [row["site"], row["model"], f"{row['plus']} of {row['cases']}", format_estimate(row, "auc")]
        rows.append(cells + [format_metric_value(row[name]) for name in _METRIC_TITLES])
    note = (
        "AUC [95% interval, by DeLong's method over patients]. F1, sensitivity and specificity are at the "
        "threshold that was fixed at the source; the last two columns choose theirs on these images. An interval "
        f"needs {MIN_PATIENTS_FOR_INTERVAL} patients of each diagnosis, and scores that overlap."
    )
    return Table("Plus disease", ["Site", "Model", "Plus", "AUC", *_METRIC_TITLES.values()], rows, 2, note)


def _build_comparison_table(comparisons: pd.DataFrame) -> Table:
    rows = []
    for row in comparisons.to_dict("records"):
        cells = [row["site"], row["baseline"], row["model"], format_estimate(row, "change", signed=True)]
        rows.append([*cells, format_p_value(row["p"]), format_p_value(row["p_holm"])])
    header = ["Site", "Baseline", "Model", "Change in AUC", "p", "p (Holm)"]
    return Table("Plus disease: between models", header, rows, 3, "DeLong's two-sided paired test, over patients.")


def _create_comparison_finding(row: dict[Any, Any]) -> Finding:
    category: FindingCategory = "unclear"
    if row["p_holm"] < ALPHA:
        category = "better" if row["change"] > 0 else "worse"
    before = format_metric_value(row["before"])
    after = format_metric_value(row["after"])
    headline = f"Plus AUC is {before} for {row['baseline']} and {after} for {row['model']}."
    if not pd.isna(row["p"]):
        test_result = f"paired p {format_p_value(row['p_holm'])}"
    elif row["standard_error"] == 0:
        test_result = "no test, since the change has no variance"
    else:
        test_result = "too few patients for a test"
    return Finding(category, headline, f"{format_count(row['cases'], 'image')}; {test_result}.")
