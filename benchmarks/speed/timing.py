"""What the measured processes share. It imports nothing of the package, so the stock side can use it too."""

import os
import time
from collections.abc import Callable

import torch

DEVICE = torch.device(os.environ.get("BENCH_DEVICE", "cpu"))


def get_synchronized_time() -> float:
    """Return `time.perf_counter()` once the device has finished its queued work."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the shortest time of `repeat_count` calls. If there are several, a warm-up call precedes them."""
    if repeat_count > 1:
        function()
    durations = []
    for _ in range(repeat_count):
        start_time = get_synchronized_time()
        function()
        durations.append(get_synchronized_time() - start_time)
    return min(durations)
