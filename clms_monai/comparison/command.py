"""The entry point of `clms compare`."""

from pathlib import Path
from typing import Any

import pandas as pd

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.comparison.experiment import read_experiment
from clms_monai.comparison.plan import Plan
from clms_monai.comparison.results import Comparison
from clms_monai.comparison.scheduler import execute_runs
from clms_monai.comparison.tables import create_main_table
from clms_monai.errors import InputError
from clms_monai.io import write_csv
from clms_monai.redaction import get_logger
from clms_monai.reporting.markup import format_latex_tables, format_markdown_tables, format_text_table
from clms_monai.runtime.distributed import get_world_size
from clms_monai.workflows.output_guard import claim_directory, stage_files

logger = get_logger(__name__)


def compare(**options: Any) -> pd.DataFrame:
    """Run methods on sites, and return a row per site, set of cases, class and method.

    Takes the options of `clms compare --help`. Runs that are finished in `output` are not repeated.
    """
    if get_world_size() > 1:
        raise InputError("compare assigns whole runs to processes, so do not call join_processes before it.")
    experiment = read_experiment(options)
    model = ModelFolder(experiment.model)
    runs = Plan(experiment, model).create_runs()
    claim_directory(
        experiment.output,
        "comparison.json",
        {"model": model.digest},
        description="a comparison that starts from another model",
    )
    failures = execute_runs(runs)
    comparison = Comparison(runs, failures, model.classes, experiment.reference)
    # These files are derived from the runs, so each command replaces them.
    with stage_files(experiment.output, owner="compare", is_claimed=True) as directory:
        _write_tables(directory, comparison)
        if experiment.report:
            from clms_monai.comparison.report import write_report  # Matplotlib is slow to import

            write_report(directory, comparison, experiment.description)
    logger.info("\n%s", format_text_table(create_main_table(comparison)))
    logger.info("\nResults: %s", experiment.output / ("report.html" if experiment.report else "table.csv"))
    if failures:
        heading = f"{len(failures)} of {len(runs)} runs failed. Repeating the command retries only these:"
        causes = [
            f"{run}: {failures[run.directory]} ({run.directory / 'error.txt'})"
            for run in runs
            if run.directory in failures
        ]
        raise InputError("\n- ".join([heading, *causes]))
    return comparison.table


def _write_tables(directory: Path, comparison: Comparison) -> None:
    for name in ("table", "runs", "cases", "metrics"):
        write_csv(directory / f"{name}.csv", getattr(comparison, name))
    for name, render in (("table.md", format_markdown_tables), ("table.tex", format_latex_tables)):
        (directory / name).write_text(render([create_main_table(comparison)]), encoding="utf-8", newline="\n")
