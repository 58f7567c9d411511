"""Scoring probabilities of Plus disease against a manifest's `plus` column."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from clms_monai.errors import InputError
from clms_monai.evaluation import roc
from clms_monai.evaluation.predictions import Predictions
from clms_monai.evaluation.statistics import apply_holm_correction, get_model_pairs, group_by_site
from clms_monai.io import Case
from clms_monai.io.discovery.diagnoses import read_diagnoses
from clms_monai.io.validation import format_truncated_list
from clms_monai.redaction import get_logger

logger = get_logger(__name__)


def build_diagnosed_cases_table(cases: Sequence[Case], models: Sequence[Predictions], source: object) -> pd.DataFrame:
    """Return one row per model that has a classifier and case that has a diagnosis. `source` names the manifest."""
    classifiers = [model for model in models if "plus_threshold" in model.record]
    diagnoses = read_diagnoses(cases, source) if classifiers else {}
    rows = []
    for model in classifiers:
        missing_ids = [case_id for case_id in diagnoses if case_id not in model.record["cases"]]
        if missing_ids:
            raise InputError(
                f"{model.directory}: has no probability for {format_truncated_list(missing_ids)}. "
                "Run `clms classify` on them."
            )
        rows += [
            {
                "case": case.id,
                "patient": case.patient,
                "site": case.site or "",
                "model": model.name,
                "plus": int(diagnoses[case.id]),
                "probability": model.record["cases"][case.id]["plus"],
                "threshold": model.record["plus_threshold"],
            }
            for case in cases
            if case.id in diagnoses
        ]
    return pd.DataFrame(rows)


class Diagnoses:
    """The metrics of each site that has both diagnoses. Holm's correction runs over the pairs of models at a site.

    Attributes:
        groups: the rows of `cases` for each such site.
    """

    def __init__(self, cases: pd.DataFrame, *, all_pairs: bool = False) -> None:
        self.cases = cases
        self.groups: dict[str, pd.DataFrame] = {}
        summary_rows: list[dict[str, Any]] = []
        comparison_rows: list[dict[str, Any]] = []
        for site, site_cases in group_by_site(cases):
            if site_cases["plus"].nunique() < 2:
                logger.warning("%s has images of one diagnosis only, and so no AUC.", site or "The data")
                continue
            self.groups[site] = site_cases
            summary_rows += [{"site": site, **row} for row in _summarise_models(site_cases)]
            comparison_rows += [{"site": site, **row} for row in _compare_models(site_cases, all_pairs)]
        self.summary = pd.DataFrame(summary_rows)
        self.comparisons = pd.DataFrame(comparison_rows)

    def get_dataframes(self) -> dict[str, pd.DataFrame]:
        """Return the tables that are not empty, by name."""
        tables = {"plus_cases": self.cases, "plus_summary": self.summary, "plus_comparisons": self.comparisons}
        return {name: table for name, table in tables.items() if len(table)}


def _summarise_models(cases: pd.DataFrame) -> list[dict[str, Any]]:
    rows = []
    for model, group in cases.groupby("model", sort=False):
        is_positive = group["plus"].to_numpy(bool)
        scores = group["probability"].to_numpy()
        threshold = group["threshold"].iloc[0]
        placement_values = roc.compute_placement_values(is_positive, scores)
        auc = placement_values[is_positive].mean()
        standard_error = roc.compute_standard_error(is_positive, placement_values, group["patient"].to_numpy(str))
        low, high = roc.compute_auc_interval(auc, standard_error)
        row = {
            "model": model,
            "cases": len(group),
            "patients": group["patient"].nunique(),
            "plus": int(is_positive.sum()),
        }
        row |= {"auc": auc, "ci_low": low, "ci_high": high, "threshold": threshold}
        rows.append(row | roc.compute_threshold_metrics(is_positive, scores, threshold))
    return rows


def _compare_models(cases: pd.DataFrame, all_pairs: bool) -> list[dict[str, Any]]:
    groups = dict(iter(cases.groupby("model", sort=False)))
    first_group = next(iter(groups.values()))
    is_positive = first_group["plus"].to_numpy(bool)
    patients = first_group["patient"].to_numpy(str)
    placement_values = {
        model: roc.compute_placement_values(is_positive, group["probability"].to_numpy())
        for model, group in groups.items()
    }
    rows = []
    for baseline, model in get_model_pairs(list(groups), all_pairs):
        before = placement_values[baseline][is_positive].mean()
        after = placement_values[model][is_positive].mean()
        differences = placement_values[model] - placement_values[baseline]
        standard_error = roc.compute_standard_error(is_positive, differences, patients)
        row = {"baseline": baseline, "model": model, "cases": len(is_positive), "before": before, "after": after}
        row |= {"change": after - before, "standard_error": standard_error}
        rows.append(row | roc.compute_paired_test(after - before, standard_error))
    corrected_p_values = apply_holm_correction(np.array([row["p"] for row in rows], dtype=float))
    return [row | {"p_holm": p_holm} for row, p_holm in zip(rows, corrected_p_values, strict=True)]
