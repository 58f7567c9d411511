"""The result tables, built from finished runs. Dice is in percent."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

import pandas as pd

import clms_monai
from benchmarks.sites.plan import (
    ABLATION_SEEDS,
    CONTINUAL_RUN,
    METHOD_COMPARISON_SITES,
    RUNS_BY_TABLE,
    SEEDS,
    TARGET_SITES,
    Run,
)
from benchmarks.sites.runner import BenchmarkRunner
from benchmarks.stock_bundles import predict_stock_mask
from clms_monai.methods import METHODS

type Rows = list[dict[str, Any]]

_NOT_RUN = "not run"


def build_main_table(runner: BenchmarkRunner) -> Rows:
    columns = {}
    for site in TARGET_SITES:
        default_runs = [Run(site, seed=seed) for seed in SEEDS]
        clms_run = Run(site, "clms")
        default_dice = [_compute_adapted_dice(runner, run) for run in default_runs]
        initial_test_dice = _compute_mean_dice(runner.get_initial_scores(default_runs[0]), "test")
        adapted_test_dice = fmean(_compute_adapted_dice(runner, run, "test") for run in default_runs)
        supervised_test_dice = _compute_adapted_dice(runner, Run(site, "supervised"), "test")
        columns[site] = {
            "Source's test cases": _compute_initial_dice(runner, Run(clms_run.source_site)),
            "Unadapted": _compute_initial_dice(runner, default_runs[0]),
            "`clms`": _compute_adapted_dice(runner, clms_run),
            "`clms_plus`": fmean(default_dice),
            "its three seeds": " / ".join(f"{dice:.1f}" for dice in default_dice),
            "`test` only: unadapted": initial_test_dice,
            "`test` only: `clms_plus`": adapted_test_dice,
            "`test` only: target labels": supervised_test_dice,
            "Gap closed, %": 100 * (adapted_test_dice - initial_test_dice) / (supervised_test_dice - initial_test_dice),
            "Core-minutes: `clms`": _read_core_minutes(runner, clms_run),
            "Core-minutes: `clms_plus`": fmean(_read_core_minutes(runner, run) for run in default_runs),
        }
    return pd.DataFrame(columns).reset_index(names="").to_dict("records")


def build_safety_table(runner: BenchmarkRunner) -> Rows:
    rows = []
    for run in filter(runner.is_finished, RUNS_BY_TABLE["safety"]):
        description = [run.site]
        if run.shift:
            description.append(run.shift)
        if run.case_limit:
            description.append(f"{run.case_limit} case(s)")
        if run.recipe == "robust":
            description.append("`robust` source")
        before = _compute_initial_dice(runner, run)
        after = _compute_adapted_dice(runner, run)
        outcome = clms_monai.ModelFolder(runner.get_model_directory(run)).sites[-1]["outcome"]
        rows.append(
            {
                "Scans": ", ".join(description),
                "Before": before,
                "After": after,
                "Change": f"{after - before:+.1f}",
                "The judge kept": "unadapted" if "unadapted model was" in outcome else "adapted",
            }
        )
    return rows


def build_continual_table(runner: BenchmarkRunner) -> Rows:
    final_model = runner.get_model_directory(CONTINUAL_RUN)
    models_by_site = {
        "runmc": runner.get_initial_model(Run("ucl")),
        "ucl": runner.get_model_directory(Run("ucl")),
        "bidmc": final_model,
    }
    rows = []
    for site, model in models_by_site.items():
        run = Run(site)
        routed_scores = runner.get_scores(final_model, run, "without_site")
        rows.append(
            {
                "Site": site,
                "After its own stage": _compute_mean_dice(runner.get_scores(model, run)),
                "At the end, site given": _compute_mean_dice(runner.get_scores(final_model, run)),
                "No site given": _compute_mean_dice(routed_scores),
                "Sent to its own state": f"{(routed_scores['state'] == site).sum()} of {len(routed_scores)}",
                "Newest weights alone": _compute_mean_dice(runner.get_scores(final_model, run, state="latest")),
            }
        )
    return rows


def build_judge_table(runner: BenchmarkRunner) -> Rows:
    rows = []
    for run in filter(runner.is_finished, RUNS_BY_TABLE["judge"]):
        log = runner.read_record(run)["judge_log"]
        dice_by_step = {candidate["step"]: candidate["dice"] for candidate in log["rows"]}
        row = {
            "Site": run.site,
            "Picked": dice_by_step[log["selected_step"]],
            "Best candidate": max(dice_by_step.values()),
        }
        before = runner.get_initial_scores(run)
        after = runner.get_adapted_scores(run)
        for name, scores in (("unadapted", before), ("adapted", after), ("both", pd.concat([before, after]))):
            row[f"Rank correlation, {name}"] = f"{scores['quality'].corr(scores['dice'], method='spearman'):.2f}"
        clms_run = Run(run.site, "clms")
        if runner.is_finished(clms_run):
            clms_dice = _compute_adapted_dice(runner, clms_run)
            clms_seconds = runner.read_record(clms_run)["seconds"]
            times = [candidate["seconds"] for candidate in log["rows"] if candidate["dice"] >= clms_dice]
            row["Time to reach `clms`"] = f"{times[0] / clms_seconds:.0%}" if times else "never"
        rows.append(row)
    return rows


def build_ablation_table(runner: BenchmarkRunner) -> Rows:
    rows = []
    for component, seeds_by_site in ABLATION_SEEDS.items():
        for site, seeds in seeds_by_site.items():
            row: dict[str, Any] = {"Part": component, "Site": site, "Seeds": len(seeds)}
            for column, ablation in (("With", None), ("Without", component)):
                runs = [Run(site, seed=seed, ablation=ablation) for seed in seeds]
                row[column] = fmean(_compute_adapted_dice(runner, run) for run in runs)
            rows.append(row)
    return rows


def build_cardiac_table(runner: BenchmarkRunner) -> Rows:
    rows = []
    for run in filter(runner.is_finished, RUNS_BY_TABLE["cardiac"]):
        unshifted = runner.get_scores(runner.get_initial_model(run), Run("acdc"))
        before = runner.get_initial_scores(run)
        after = runner.get_adapted_scores(run)
        lost_dice = _compute_mean_dice(unshifted) - _compute_mean_dice(before)
        regained_dice = _compute_mean_dice(after) - _compute_mean_dice(before)
        rows.append(
            {
                "Recipe": f"`{run.recipe}`",
                "Unshifted": _format_class_dice(unshifted),
                "ASD, mm": unshifted["asd_mm"].mean(),
                "Shift": run.shift,
                "Before": _format_class_dice(before),
                "After": _format_class_dice(after),
                "Regained, %": 100 * regained_dice / lost_dice,
            }
        )
    return rows


def build_imported_table(runner: BenchmarkRunner) -> Rows:
    rows = []
    for run in RUNS_BY_TABLE["imported"]:
        mask_directory = runner.get_masks(runner.get_initial_model(run), run)
        differing_voxel_count = 0
        for case in pd.read_csv(runner.get_manifest(run)).itertuples():
            reference = predict_stock_mask(runner.get_stock_bundle(run), case.image)
            actual = clms_monai.read_image(mask_directory / f"{case.case}.nii.gz")
            differing_voxel_count += int((actual != reference).sum())
        rows.append(
            {
                "Network": run.recipe,
                "Source's test cases": _compute_initial_dice(runner, Run(run.source_site, recipe=run.recipe)),
                "Site": run.site,
                "Voxels unlike stock MONAI's": differing_voxel_count,
                "Before": _compute_initial_dice(runner, run),
                "After": _compute_adapted_dice(runner, run),
                "Core-minutes": _read_core_minutes(runner, run),
            }
        )
    return rows


def build_search_table(runner: BenchmarkRunner) -> Rows:
    runs_by_method: dict[str, list[Run]] = {}
    for run in RUNS_BY_TABLE["search"]:
        runs_by_method.setdefault(run.method, []).append(run)
    rows = []
    for method, runs in runs_by_method.items():
        row = {"Method": f"`{method}`"}
        for column, run in zip(("Lowest", "Middle", "Highest"), runs, strict=True):
            row[column] = f"{run.lr:g}: {_format_cell(_compute_adapted_dice(runner, run))}"
        rows.append(row)
    return rows


def build_method_table(runner: BenchmarkRunner) -> Rows:
    row: dict[str, Any] = {"Method": "unadapted", "Sees": ""}
    source_dice = []
    for run in map(Run, METHOD_COMPARISON_SITES):
        row[run.site] = _format_split_dice(runner.get_initial_scores(run), run)
        source_dice.append(_compute_initial_dice(runner, Run(run.source_site)))
    row["Source afterwards"] = " / ".join(f"{dice:.0f}" for dice in source_dice)
    row["Core-minutes"] = ""
    rows = [row]
    for method in METHODS:
        runs = [run for run in RUNS_BY_TABLE["methods"] if run.method == method and runner.is_finished(run)]
        if runs:
            rows.append(_build_method_row(runner, runs))
    return rows


def _build_method_row(runner: BenchmarkRunner, runs: list[Run]) -> dict[str, Any]:
    """Return the row of the finished `runs` of one method."""
    requirements = runs[0].requirements
    inputs = {
        "labels": requirements.labels == "required",
        "tags": requirements.tags,
        "source": requirements.source,
        "parts": requirements.parts,
    }
    source_dice = [_compute_mean_dice(runner.get_source_scores(run)) for run in runs]
    return {
        "Method": f"`{runs[0].method}`",
        "Sees": ", ".join(name for name, is_used in inputs.items() if is_used),
        **{run.site: _format_split_dice(runner.get_adapted_scores(run), run) for run in runs},
        "Source afterwards": " / ".join(f"{dice:.0f}" for dice in source_dice),
        "Core-minutes": _read_core_minutes(runner, runs[0]),
    }


def build_clms_ablation_table(runner: BenchmarkRunner) -> Rows:
    return [
        {"Ablation": f"`{run.ablation}`" if run.ablation else "none", "Dice": _compute_adapted_dice(runner, run)}
        for run in RUNS_BY_TABLE["clms_ablation"]
    ]


def format_markdown_table(rows: Rows) -> str:
    """Format `rows` with the columns of the first."""
    if not rows:
        return _NOT_RUN
    header = list(rows[0])
    lines = [header, ["---"] * len(header)]
    lines += [[_format_cell(row.get(column, _NOT_RUN)) for column in header] for row in rows]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return _NOT_RUN if math.isnan(value) else f"{value:.1f}"
    return str(value)


def _format_class_dice(scores: pd.DataFrame) -> str:
    """Format the mean Dice over the classes, and in brackets that of each class."""
    class_dice = scores.groupby("class", sort=False)["dice"].mean()
    return f"{class_dice.mean():.1f} ({' / '.join(f'{dice:.0f}' for dice in class_dice)})"


def _format_split_dice(scores: pd.DataFrame, run: Run) -> str:
    """Format the Dice of all cases, if `run` scores them, and that of the test split."""
    overall = "–" if run.scored_split else f"{_compute_mean_dice(scores):.1f}"
    return f"{overall} / {_compute_mean_dice(scores, 'test'):.1f}"


def _compute_mean_dice(scores: pd.DataFrame, split: str | None = None) -> float:
    if split:
        scores = scores[scores["split"] == split]
    return scores["dice"].mean()


def _compute_initial_dice(runner: BenchmarkRunner, run: Run) -> float:
    return _compute_mean_dice(runner.get_initial_scores(run))


def _compute_adapted_dice(runner: BenchmarkRunner, run: Run, split: str | None = None) -> float:
    """Return NaN if `run` is unfinished."""
    return _compute_mean_dice(runner.get_adapted_scores(run), split) if runner.is_finished(run) else math.nan


def _read_core_minutes(runner: BenchmarkRunner, run: Run) -> float:
    """Return NaN if `run` is unfinished."""
    return runner.read_record(run)["seconds"] / 60 if runner.is_finished(run) else math.nan


TABLE_BUILDERS: dict[str, Callable[[BenchmarkRunner], Rows]] = {
    "main": build_main_table,
    "safety": build_safety_table,
    "continual": build_continual_table,
    "judge": build_judge_table,
    "ablation": build_ablation_table,
    "cardiac": build_cardiac_table,
    "imported": build_imported_table,
    "search": build_search_table,
    "methods": build_method_table,
    "clms_ablation": build_clms_ablation_table,
}
