"""Produce result tables on the public sites. An interrupted run resumes. Start one process per core.

python -m benchmarks.sites --data DATA --work runs main safety
"""

import argparse
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from filelock import Timeout

from benchmarks.sites.plan import RUNS_BY_TABLE, Run
from benchmarks.sites.runner import BenchmarkRunner
from benchmarks.sites.tables import TABLE_BUILDERS, format_markdown_table


def execute_pending_runs(runner: BenchmarkRunner, runs: Sequence[Run], *, blocking: bool) -> None:
    """Execute the unfinished `runs`. Without `blocking`, skip those that another process has locked."""
    for run in runs:
        with suppress(Timeout), runner.create_lock(run.name).acquire(blocking=blocking):
            is_ready = run.previous_run is None or runner.is_finished(run.previous_run)
            if is_ready and not runner.is_finished(run):
                print(f"running {run.name}", flush=True)
                runner.execute_run(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=list(RUNS_BY_TABLE))
    parser.add_argument("--data", type=Path, required=True, help="contains prostate/, polyp/, fundus/ and cardiac/")
    parser.add_argument("--work", type=Path, default=Path("runs"), help="stores the models and the scores")
    parser.add_argument("--only", default="", help="a regular expression: execute only matching runs; print no table")
    parser.add_argument("--finished", action="store_true", help="execute no run; print the tables of finished runs")
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # times are then core-minutes, and results are independent of the number of cores
    runner = BenchmarkRunner(arguments.data.resolve(), arguments.work.resolve())
    if not arguments.finished:
        runs = [run for name in arguments.tables for run in RUNS_BY_TABLE[name] if re.search(arguments.only, run.name)]
        execute_pending_runs(runner, runs, blocking=False)
        execute_pending_runs(runner, runs, blocking=True)
    if not arguments.only:
        for name in arguments.tables:
            print(f"\n## {name}\n\n{format_markdown_table(TABLE_BUILDERS[name](runner))}")


if __name__ == "__main__":
    main()
