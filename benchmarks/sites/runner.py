"""Executes runs through the public interface, and caches their models and scores on disk."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from filelock import FileLock

import clms_monai
from benchmarks import stock_bundles
from benchmarks.sites.plan import CLASSES_BY_TASK, RUNS_BY_TABLE, SOURCE_SITE_BY_TASK, Run
from benchmarks.sites.shifts import write_shifted_case
from clms_monai.io import write_csv, write_json
from clms_monai.runtime.allocator import allow_allocator_tuning

type ManifestVariant = Literal["labelled", "unlabelled", "without_site"]

_DROPPED_COLUMNS = {"labelled": [], "unlabelled": ["label"], "without_site": ["site"]}


@dataclass(frozen=True)
class BenchmarkRunner:
    """The `get_*` methods compute a result when it is first requested.

    Attributes:
        data_directory: contains `TASK/manifest.csv` for each task.
        work_directory: the cache. Several processes may share it.
    """

    data_directory: Path
    work_directory: Path

    def create_lock(self, name: str) -> FileLock:
        directory = self.work_directory / "locks"
        directory.mkdir(parents=True, exist_ok=True)
        return FileLock(directory / name)

    def get_model_directory(self, run: Run) -> Path:
        return self.work_directory / "models" / run.name

    def get_initial_model(self, run: Run) -> Path:
        """Return the model directory that `run` adapts."""
        if run.previous_run:
            return self.get_model_directory(run.previous_run)
        directory = self.work_directory / "sources" / f"{run.task}-{run.recipe}"
        with self.create_lock(directory.name):
            if not clms_monai.ModelFolder.is_model_directory(directory):
                self._create_source_model(run, directory)
        return directory

    def get_stock_bundle(self, run: Run) -> Path:
        """Return the bundle of the network `run.recipe`, trained at the source site with stock MONAI."""
        directory = self.work_directory / "stock_bundles" / run.recipe
        if not (directory / "models" / "model.pt").exists():
            cases = stock_bundles.read_training_cases(self._get_task_manifest(run), run.source_site)
            stock_bundles.train_bundle(cases, run.recipe, directory)
        return directory

    def get_manifest(self, run: Run, variant: ManifestVariant = "labelled") -> Path:
        """Return the manifest of the run's cases."""
        path = self.work_directory / "manifests" / f"{run.cohort_name}-{variant}.csv"
        with self.create_lock(path.name):
            if not path.exists():
                write_csv(path, self._select_cases(run).drop(columns=_DROPPED_COLUMNS[variant]))
        return path

    def get_masks(self, model: Path, run: Run, variant: ManifestVariant = "labelled", state: str | None = None) -> Path:
        """Return the directory of the masks that `model` predicts for the run's cases. `scores` is its sibling."""
        name_parts = [model.name, run.cohort_name, variant, state, run.scored_split]
        directory = self.work_directory / "scores" / "_".join(filter(None, name_parts))
        cohort = {"data": self.get_manifest(run, variant), "split": run.scored_split}
        with self.create_lock(directory.name):
            if not (directory / "scores" / "cases.csv").exists():
                review = run in RUNS_BY_TABLE["judge"]
                clms_monai.predict(model=model, state=state, review=review, output=directory / "masks", **cohort)
                clms_monai.evaluate(
                    predictions=directory / "masks", output=directory / "scores", report=False, **cohort
                )
        return directory / "masks"

    def get_scores(
        self, model: Path, run: Run, variant: ManifestVariant = "labelled", state: str | None = None
    ) -> pd.DataFrame:
        """Return one row per case and class, with its Dice in percent, ASD, split, label-free quality and state."""
        mask_directory = self.get_masks(model, run, variant, state)
        scores = pd.read_csv(mask_directory.with_name("scores") / "cases.csv")
        scores = scores.filter(regex="^(case|class|dice|asd_..)$")
        scores = scores.merge(pd.read_csv(mask_directory / "review.csv"))
        scores = scores.merge(pd.read_csv(self.get_manifest(run, variant))[["case", "split"]])
        return scores.assign(dice=100 * scores["dice"])

    def get_initial_scores(self, run: Run) -> pd.DataFrame:
        return self.get_scores(self.get_initial_model(run), run)

    def get_adapted_scores(self, run: Run) -> pd.DataFrame:
        return self.get_scores(self.get_model_directory(run), run)

    def get_source_scores(self, run: Run) -> pd.DataFrame:
        """Return the scores of the source's test cases under the newest weights of the adapted model."""
        return self.get_scores(self.get_model_directory(run), Run(run.source_site), state="latest")

    def is_finished(self, run: Run) -> bool:
        return self._get_record_path(run).exists()

    def read_record(self, run: Run) -> dict[str, Any]:
        """Return the CPU `seconds` of a finished run, and the `judge_log` of `DiceLoggingJudge` if it had one."""
        return json.loads(self._get_record_path(run).read_text())

    def execute_run(self, run: Run) -> None:
        """Adapt, compute the scores that the run's tables need, and write the run's record."""
        initial_model = self._get_equipped_model(run) if run.requirements.parts else self.get_initial_model(run)
        output_directory = self.get_model_directory(run)
        options = run.get_method_overrides()
        if run.requirements.source:
            options["source_data"] = self._get_task_manifest(run)
        log_path = output_directory.with_name(f"{run.name}.candidates.json")
        if run in RUNS_BY_TABLE["judge"]:
            options["judge_def"] = {
                "_target_": "benchmarks.sites.logging_judge.DiceLoggingJudge",
                "manifest_path": str(self.get_manifest(run)),
                "log_path": str(log_path),
            }
        manifest_path = self.get_manifest(run, "labelled" if run.reads_labels else "unlabelled")

        start_time = time.process_time()
        with allow_allocator_tuning():  # as `clms adapt` runs
            clms_monai.adapt(
                model=initial_model,
                data=manifest_path,
                output=output_directory,
                method=run.method,
                seed=run.seed,
                steps=run.steps,
                derive_tags=run.requirements.tags,
                report=False,
                **options,
            )
        judge_log = json.loads(log_path.read_text()) if log_path.exists() else {}
        seconds = time.process_time() - start_time - judge_log.get("logging_seconds", 0)
        start_time = time.process_time()
        self.get_adapted_scores(run)
        if run.requirements.per_scan:  # such a method adapts during prediction
            seconds += time.process_time() - start_time

        if run in RUNS_BY_TABLE["safety"] + RUNS_BY_TABLE["cardiac"]:
            self.get_initial_scores(run)
        if run in RUNS_BY_TABLE["methods"]:
            self.get_source_scores(run)
        write_json(self._get_record_path(run), {"seconds": seconds, "judge_log": judge_log})

    def _get_task_manifest(self, run: Run) -> Path:
        return self.data_directory / run.task / "manifest.csv"

    def _get_record_path(self, run: Run) -> Path:
        return self.work_directory / "records" / f"{run.name}.json"

    def _create_source_model(self, run: Run, output_directory: Path) -> None:
        if run.recipe in stock_bundles.NETWORKS:
            clms_monai.import_model(model=self.get_stock_bundle(run), site=run.source_site, output=output_directory)
            return
        with allow_allocator_tuning():
            clms_monai.train(
                task=run.task,
                data=self._get_task_manifest(run),
                output=output_directory,
                site=run.source_site,
                classes=CLASSES_BY_TASK.get(run.task),
                preset="compact",
                recipe=run.recipe,
            )

    def _get_equipped_model(self, run: Run) -> Path:
        model = self.get_initial_model(run)
        output_directory = model.with_name(f"{model.name}-equipped")
        with self.create_lock("equip"):
            return clms_monai.equip(model=model, data=self._get_task_manifest(run), output=output_directory)

    def _select_cases(self, run: Run) -> pd.DataFrame:
        manifest_path = self._get_task_manifest(run)
        cases = pd.read_csv(manifest_path).query("site == @run.site")
        for column in ("image", "label"):
            cases[column] = [str(manifest_path.parent / name) for name in cases[column]]
        if run.site in SOURCE_SITE_BY_TASK.values():
            cases = cases.query("split == 'test'").assign(split="train")
        if run.case_limit:
            cases = cases.query("split == 'train'").head(run.case_limit)
        if run.shift:
            directory = self.work_directory / "shifted" / run.cohort_name
            paths = [write_shifted_case(run.shift, case.image, case.label, directory) for case in cases.itertuples()]
            image_paths, label_paths = zip(*paths, strict=True)
            cases = cases.assign(site=run.cohort_name, image=image_paths, label=label_paths)
        return cases
