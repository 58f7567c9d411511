"""Print the speed table. All groups together need no data, about 30 core-minutes and 12 GB of memory.

python -m benchmarks.speed [GROUP ...] [--device cuda] [--work DIR]
"""

import argparse
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.speed.rows import GROUPS, Row
from benchmarks.speed.runner import SpeedRunner
from clms_monai.runtime.devices import has_native_bfloat16, select_device

HEADER = ("Job", "Reference", "Its time, s", "Ours, s", "Ratio", "Peak GB, its / ours", "Note")


def format_row(row: Row) -> str:
    measurements = (row.reference, row.actual)
    times = [f"{float(format(measurement['seconds'], '.3g')):g}" for measurement in measurements]
    peaks = [f"{measurement['peak_gb']:.2f}" if "peak_gb" in measurement else "–" for measurement in measurements]
    ratio = f"{row.reference['seconds'] / row.actual['seconds']:.2f}×"
    return "| " + " | ".join([row.job, row.reference_name, *times, ratio, " / ".join(peaks), row.note]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", choices=list(GROUPS), help="default: all")
    parser.add_argument("--device")
    parser.add_argument(
        "--work",
        type=Path,
        help="stores the inputs and the finished measurements, which a later run reuses; to measure a group again, "
        "delete it from DIR/measurements (default: a temporary directory)",
        metavar="DIR",
    )
    arguments = parser.parse_args()
    device = select_device(arguments.device)
    os.environ["BENCH_DEVICE"] = str(device)  # read by the measured processes
    thread_count = torch.get_num_threads()

    precision = "bfloat16" if has_native_bfloat16(device) else "float32"
    print(f"{device}, {thread_count} thread(s), ours in {precision}\n")
    print("| " + " | ".join(HEADER) + " |")
    print("|---" * len(HEADER) + "|", flush=True)
    with nullcontext(arguments.work) if arguments.work else TemporaryDirectory() as directory:
        work_directory = Path(directory).resolve()
        group_seconds = {}
        for group in arguments.groups or GROUPS:
            start_time = time.perf_counter()
            measurement_directory = work_directory / "measurements" / group / f"{device}-{thread_count}-threads"
            runner = SpeedRunner(work_directory / "inputs", measurement_directory, str(device))
            for row in GROUPS[group](runner):
                print(format_row(row), flush=True)
            group_seconds[group] = time.perf_counter() - start_time
    durations = ", ".join(f"{group} {seconds:.0f} s" for group, seconds in group_seconds.items())
    print(f"\nElapsed time, including the generation of inputs: {durations}.", file=sys.stderr)


if __name__ == "__main__":
    main()
