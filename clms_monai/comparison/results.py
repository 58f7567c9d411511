"""The aggregation of the stored runs into tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from clms_monai.comparison.experiment import UNADAPTED
from clms_monai.comparison.run import DONE, FAILED, SOURCE, TARGET, Run
from clms_monai.evaluation import statistics
from clms_monai.evaluation.columns import IDENTIFIER_COLUMNS

MEAN = "mean of classes"
# The values of the table's `split` column.
ALL = "all"
TEST = "test"
_CASE_KEYS = ["case", "patient", "site", "model"]
_LEADING_COLUMNS = ["target_site", "method", "seed", "role", "site", "split", "case", "patient", "class", "status"]
_TEST_STATISTICS = ("change", "p", "p_holm")


class Comparison:
    """The results of all runs. A run that failed, diverged or is not applicable has rows without scores.

    Attributes:
        runs: a row per run, with its status, outcome and minutes.
        cases: a row per run, case and class, with every metric. `role` is target or source.
        metrics: `statistics.summarise` of every metric, by site and set of cases.
        table: a row per site, set of cases, class and method.
        distance_metrics: the ASD columns that the table has: `asd_mm`, `asd_px` or both.
    """

    def __init__(
        self, runs: Sequence[Run], failures: Mapping[Path, str], classes: Sequence[str], reference: str
    ) -> None:
        self.reference = reference
        self.classes = [*classes, MEAN] if len(classes) > 1 else list(classes)
        self._failures = failures
        done_runs = [run for run in runs if self._get_outcome(run)["status"] == DONE]
        self._scores = {(run.directory, step): run.read_scores(step) for run in done_runs for step in run.scorings}
        self._source_runs = [run for run in runs if run.site is None]
        self._runs_by_site: dict[str, dict[str, list[Run]]] = {}
        for run in runs:
            if run.site is not None:
                self._runs_by_site.setdefault(run.site, {}).setdefault(run.name, []).append(run)
        self.runs = self._create_runs_table(runs)
        self.cases = self._collect_case_scores(runs)
        self.distance_metrics = [name for name in ("asd_mm", "asd_px") if name in self.cases]
        summaries = []
        rows: list[dict[str, Any]] = []
        for site, site_runs in self._runs_by_site.items():
            for split in _list_splits(site_runs[UNADAPTED][0]):
                runs_by_method = _select_comparable_runs(site_runs, split)
                summary, cell_statistics = self._compute_statistics(runs_by_method, split)
                summaries.append(summary.assign(split=split))
                rows += self._create_table_rows({"site": site, "split": split}, runs_by_method, cell_statistics)
        self.metrics = pd.concat(summaries, ignore_index=True).rename(columns={"model": "method"})
        self.table = pd.DataFrame(rows, columns=self._list_columns())

    def _list_columns(self) -> list[str]:
        columns = ["site", "split", "class", "method", "supervision", "cases", "patients", "seeds"]
        columns += _list_estimate_columns("dice", "seed_sd", *_TEST_STATISTICS)
        for metric in self.distance_metrics:
            distance_statistics = ("median", "infinite", "undefined", "mean_of_finite")
            columns += _list_estimate_columns(metric, *distance_statistics, *_TEST_STATISTICS)
        return [*columns, *_list_estimate_columns("source_dice"), "against", "test_note", "minutes", "note"]

    def _create_runs_table(self, runs: Sequence[Run]) -> pd.DataFrame:
        rows = []
        for run in runs:
            if run.adapt_options:
                row = {"site": run.site, "method": run.name, "seed": run.seed, "minutes": self._compute_minutes(run)}
                rows.append(row | self._get_outcome(run))
        return pd.DataFrame(rows, columns=["site", "method", "seed", "status", "minutes", "outcome"])

    def _get_outcome(self, run: Run) -> dict[str, str]:
        if run.directory in self._failures:
            return {"status": FAILED, "outcome": self._failures[run.directory]}
        return {key: run.read_record()[key] for key in ("status", "outcome")}

    def _compute_minutes(self, run: Run) -> float:
        """Return the adaptation time, including any time by which per-scan adaptation extends prediction."""
        if (run.directory, TARGET) not in self._scores:
            return math.nan
        seconds = run.read_record()["seconds"]
        if run.adapts_at_prediction:
            method_record = run.read_record(TARGET)
            unadapted_record = self._runs_by_site[str(run.site)][UNADAPTED][0].read_record(TARGET)
            baseline_seconds = 0
            if unadapted_record:
                case_ratio = len(method_record["cases"]) / len(unadapted_record["cases"])
                baseline_seconds = unadapted_record["seconds"] * case_ratio
            seconds += max(0, method_record["seconds"] - baseline_seconds)
        return seconds / 60

    def _collect_case_scores(self, runs: Sequence[Run]) -> pd.DataFrame:
        frames = [
            scores.drop(columns="model").assign(method=run.name, seed=run.seed, target_site=run.site, role=step)
            for run in runs
            for step in run.scorings
            if (scores := self._scores.get((run.directory, step))) is not None
        ]
        cases = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=_LEADING_COLUMNS)
        return cases[[*_LEADING_COLUMNS, *cases.columns.drop(_LEADING_COLUMNS)]].astype({"seed": "Int64"})

    def _collect_seed_scores(self, runs: Sequence[Run], step: str, split: str) -> list[pd.DataFrame]:
        """Return the scores of each finished run. Each case's mean over the classes is added as the class `MEAN`."""
        frames = []
        for run in runs:
            if (scores := self._scores.get((run.directory, step))) is not None:
                scores = scores[(scores["split"] == split) | (split == ALL)].drop(columns=["split", "status"])
                if len(self.classes) > 1:
                    means = _average_metrics(scores.drop(columns="class"), _CASE_KEYS).assign(**{"class": MEAN})
                    scores = pd.concat([scores, means], ignore_index=True)
                frames.append(scores)
        return frames

    def _compute_statistics(
        self, runs_by_method: Mapping[str, list[Run]], split: str
    ) -> tuple[pd.DataFrame, dict[Any, dict[str, Any]]]:
        """Return the summary of one site's cases, and the table's statistics by method and class."""
        scores_by_method = {
            name: frames
            for name, runs in runs_by_method.items()
            if (frames := self._collect_seed_scores(runs, TARGET, split))
        }
        if not scores_by_method:
            return pd.DataFrame(), {}
        reference_name = self.reference if self.reference in scores_by_method else UNADAPTED
        # `statistics` tests each model against the first.
        names = sorted(scores_by_method, key=lambda name: name != reference_name)
        cases = pd.concat([_average_over_seeds(scores_by_method[name]) for name in names], ignore_index=True)
        metrics = ["dice", *(name for name in self.distance_metrics if name in cases)]
        summary = statistics.summarise_metrics(cases)
        cell_statistics: dict[Any, dict[str, Any]] = {}
        for row in summary[summary["metric"].isin(metrics)].to_dict("records"):
            counts = {"cases": row["cases"], "patients": row["patients"]}
            cell = cell_statistics.setdefault((row["model"], row["class"]), counts)
            cell[row["metric"]] = row["mean"]
            cell |= {f"{row['metric']}_{key}": value for key, value in row.items()}
        if reference_name in scores_by_method:
            tests = statistics.compare_models(cases[[*_CASE_KEYS, "class", *metrics]])
            for row in tests.to_dict("records"):
                cell = cell_statistics[row["model"], row["class"]]
                cell |= {f"{row['metric']}_{key}": row[key] for key in _TEST_STATISTICS}
                if row["metric"] == "dice":
                    cell |= {"against": reference_name, "test_note": row["note"]}
        for name, frames in scores_by_method.items():
            means = pd.concat([frame.groupby("class")["dice"].mean() for frame in frames], axis=1)
            for class_name, standard_deviation in means.std(axis=1).items():
                cell_statistics[name, class_name] |= {"seeds": len(frames), "dice_seed_sd": standard_deviation}
        return summary, cell_statistics

    def _compute_source_dice(self, runs: Sequence[Run]) -> dict[str, dict[str, float]]:
        frames = self._collect_seed_scores(runs if runs[0].adapt_options else self._source_runs, SOURCE, ALL)
        if not frames:
            return {}
        by_class = {}
        for name, cases in _average_over_seeds(frames).groupby("class"):
            low, high = statistics.compute_bootstrap_interval(cases["dice"], cases["site"] + "/" + cases["patient"], 0)
            by_class[name] = {
                "source_dice": cases["dice"].mean(),
                "source_dice_ci_low": low,
                "source_dice_ci_high": high,
            }
        return by_class

    def _create_table_rows(
        self,
        block_keys: dict[str, str],
        runs_by_method: Mapping[str, list[Run]],
        cell_statistics: Mapping[Any, dict[str, Any]],
    ) -> Iterator[dict[str, Any]]:
        source_columns = {name: self._compute_source_dice(runs) for name, runs in runs_by_method.items()}
        method_columns = {
            name: {
                "supervision": runs[0].supervision,
                "seeds": 0,
                "minutes": pd.Series([self._compute_minutes(run) for run in runs]).mean(),
                "note": self._format_note(runs),
            }
            for name, runs in runs_by_method.items()
        }
        for class_name in self.classes:
            for name in runs_by_method:
                row = block_keys | {"class": class_name, "method": name} | method_columns[name]
                yield row | cell_statistics.get((name, class_name), {}) | source_columns[name].get(class_name, {})

    def _format_note(self, runs: Sequence[Run]) -> str:
        """Return the status of the unfinished seeds, grouped by cause."""
        causes: dict[str, list[str]] = {}
        for run in runs:
            if (outcome := self._get_outcome(run))["status"] != DONE:
                causes.setdefault("{status}: {outcome}".format(**outcome), []).append(str(run.seed))
        return " ".join(
            cause if len(numbers) == len(runs) else f"without seed {', '.join(numbers)} ({cause})"
            for cause, numbers in causes.items()
        )


def _select_comparable_runs(runs_by_method: Mapping[str, list[Run]], split: str) -> dict[str, list[Run]]:
    """Return the methods that are scored on `split`."""
    return {name: runs for name, runs in runs_by_method.items() if split == TEST or not runs[0].is_test_only}


def _list_estimate_columns(metric: str, *suffixes: str) -> list[str]:
    return [metric, *(f"{metric}_{suffix}" for suffix in ("ci_low", "ci_high", *suffixes))]


def _list_splits(unadapted: Run) -> list[str]:
    """Return the splits on which a site's methods are compared."""
    scoring = unadapted.scorings[TARGET]
    splits = []
    if scoring.split is None:
        splits.append(ALL)
    if scoring.sites[0].test_cases:
        splits.append(TEST)
    return splits


def _average_over_seeds(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Average each case's scores over the seeds, which are not independent cases."""
    return _average_metrics(pd.concat(frames), [*_CASE_KEYS, "class"])


def _average_metrics(scores: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Average the metrics of the rows with equal `keys`. An infinite value propagates, and NaN is excluded."""
    metrics = [name for name in scores if name not in IDENTIFIER_COLUMNS]
    return scores.groupby(keys, sort=False)[metrics].mean().reset_index()
