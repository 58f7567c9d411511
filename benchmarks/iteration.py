"""Time a full-size CLMS iteration by the protocol of `plain_clms.py`, and print one line of JSON.

python -m benchmarks.iteration [--batch 1] [--steps 3] [--device cpu]
"""

import argparse
import json
import resource
import time
from dataclasses import replace

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from clms_monai import CLMS, Context, DeepLabV2, ModelSpec, SegmentationModel, SliceWindowInferer
from clms_monai.acceleration import accelerate
from clms_monai.data.sampler import PatchSampler
from clms_monai.data.scan import Scan
from clms_monai.engine.trainer import Trainer
from clms_monai.engine.updates import apply_update
from clms_monai.methods.base import Batch
from clms_monai.runtime.allocator import allow_allocator_tuning, retain_freed_memory
from clms_monai.runtime.devices import move_to_device, select_device

IMAGE_SIZE = 384
# The source model's labels are cached per image and flip. A 2D image has 4 flips, and the shortest published
# schedule draws it 50 times, so this is an upper bound.
CACHE_MISS_RATE = 4 / 50


def create_context(slice_count: int, device: torch.device) -> Context:
    """Return a DeepLabV2 with random weights, and `slice_count` random RGB images each as target and auxiliary data."""
    patch_size = (IMAGE_SIZE, IMAGE_SIZE)
    samplers = []
    for _ in range(2):
        slices = torch.rand(slice_count, 3, *patch_size).half() * 2 - 1
        samplers.append(PatchSampler([Scan("", slices.movedim(0, -1))], patch_size=patch_size, device=device))
    spec = ModelSpec(
        spatial_dims=2,
        in_channels=3,
        class_names=("foreground",),
        activation="sigmoid",
        patch_size=patch_size,
        intensity_range="unit",
        flip_axes=(0, 1),
    )
    model = SegmentationModel(DeepLabV2(), spec, inferer=SliceWindowInferer(roi_size=IMAGE_SIZE))
    return Context(initial_model=move_to_device(model, device), scans=samplers[0], auxiliary=samplers[1])


def measure_iteration(batch_size: int, step_count: int, device: torch.device) -> dict[str, float]:
    """Return median times over `step_count` steps, after one warm-up step that also counts the operations.

    Each step samples its batch twice. The first call fills the label cache and is timed separately, so that its cost
    can be weighted by the cache miss rate.
    """
    torch.manual_seed(0)
    context = create_context(4 * batch_size * (step_count + 3), device)
    method = move_to_device(CLMS(batch_size=batch_size), device)
    (stage,) = method.stages(context)
    timestamps = []

    def record_timestamp() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()
        timestamps.append(time.perf_counter())

    def sample_twice(rng: torch.Generator, step: int) -> Batch:
        record_timestamp()
        stage.sample(torch.Generator().set_state(rng.get_state()), step)
        record_timestamp()
        return stage.sample(rng, step)

    with accelerate(method):
        batch = stage.sample(torch.Generator(), 0)
        with FlopCounterMode(display=False) as flop_counter:
            for update in stage.updates:
                apply_update(update, batch, device=device)
    Trainer(method, [replace(stage, steps=step_count, sample=sample_twice)], device=device, seed=0).run()
    record_timestamp()
    cache_miss_seconds, step_seconds = np.median(np.diff(timestamps).reshape(-1, 2), axis=0)
    return {
        "seconds_per_step": step_seconds + CACHE_MISS_RATE * cache_miss_seconds,
        # Without auxiliary data, half of the batch is randomly augmented and always misses the cache.
        "seconds_without_auxiliary": step_seconds + (1 + CACHE_MISS_RATE) * cache_miss_seconds / 2,
        "peak_gb": get_peak_bytes(device) / 1e9,
        "gflops": flop_counter.get_total_flops() / step_seconds / 1e9,
    }


def get_peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    with allow_allocator_tuning(), retain_freed_memory():  # as `clms adapt` trains
        print(json.dumps(measure_iteration(arguments.batch, arguments.steps, select_device(arguments.device))))


if __name__ == "__main__":
    main()
