"""The package's side of the rows that are timed inside a process. Times exclude the import of PyTorch and MONAI."""

import copy
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

import clms_monai
from benchmarks.speed import volume_inputs
from benchmarks.speed.timing import DEVICE, get_synchronized_time, measure_seconds
from clms_monai.acceleration import accelerate
from clms_monai.engine.running import RunSettings, create_sampler, create_trainer, run_trainer
from clms_monai.engine.trainer import Handler, Trainer
from clms_monai.engine.updates import apply_update
from clms_monai.io import find_cases
from clms_monai.methods import METHODS, get_method_class
from clms_monai.methods.base import Context, Method, Stage, Update
from clms_monai.runtime.allocator import allow_allocator_tuning
from clms_monai.runtime.devices import autocast, has_native_bfloat16, move_to_device
from clms_monai.workflows.scan_loading import ScanLoader


@dataclass
class StepTimer(Handler):
    """Records the time at which a run starts and each step ends, and the stage of each step."""

    timestamps: list[float] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)

    def on_start(self, trainer: Trainer) -> None:
        self.timestamps.append(get_synchronized_time())

    def on_step(self, trainer: Trainer) -> None:
        self.timestamps.append(time.perf_counter())
        self.stages.append(trainer.last_step.stage)

    def get_durations(self) -> list[float]:
        return np.diff(self.timestamps).tolist()

    def get_last_stage_durations(self) -> list[float]:
        """Return the step times of the last stage that has updates, or of the last stage if none has."""
        training_stages = [stage for stage in self.stages if stage.updates]
        name = (training_stages or self.stages)[-1].name
        return [seconds for stage, seconds in zip(self.stages, self.get_durations(), strict=True) if stage.name == name]


@contextmanager
def time_steps() -> Iterator[StepTimer]:
    """Attach a timer to the `Trainer` that runs inside the context."""
    timer = StepTimer()
    original_run = Trainer.run

    def run_with_timer(trainer: Trainer) -> None:
        trainer.handlers.append(timer)
        original_run(trainer)

    with patch.object(Trainer, "run", run_with_timer):
        yield timer


def time_command(command: str, *, tune_allocator: bool = False, **options: Any) -> dict[str, float]:
    """Time `clms_monai.<command>(**options)`. If it trains, `step_seconds` is the median step, without the first.

    Args:
        tune_allocator: tune the allocator as the CLI does. A Python caller does not get that.
    """
    function = getattr(clms_monai, command)
    options = {"device": str(DEVICE), **options}
    with time_steps() as timer, allow_allocator_tuning() if tune_allocator else nullcontext():
        measurement = {"seconds": measure_seconds(lambda: function(**options))}
    if durations := timer.get_durations()[1:]:
        measurement["step_seconds"] = median(durations)
    return measurement


def time_dicom_reader(directory: str, reader: str) -> dict[str, float]:
    """Time `reader`, "simpleitk" or "clms_monai". Both import the same modules, so their peak memory is comparable."""
    import SimpleITK

    def read_with_simpleitk() -> np.ndarray:
        file_names = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(directory)
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(file_names))

    read = read_with_simpleitk if reader == "simpleitk" else lambda: clms_monai.read_image(directory)
    return {"seconds": measure_seconds(read, repeat_count=2)}


def estimate_default_adaptation(model: str, data: str, output: str) -> dict[str, float]:
    """Extrapolate the time of the default adaptation to a full-size network.

    A complete run of `model`, whose network is minimal, gives the number of slices in training and in inference, and
    the time of everything else. The cost of a slice is then measured on DeepLabV2.
    """
    slice_counts: Counter[str] = Counter()
    original_forward = clms_monai.PyramidNet.forward

    def count_and_forward(network: nn.Module, images: Tensor) -> Tensor:
        slice_counts["training" if torch.is_grad_enabled() else "inference"] += len(images)
        return original_forward(network, images)

    # The worst case: no early stopping, re-estimated batch norm statistics, and the report of an accepted model.
    options = {"judge_def#patience": 99, "judge_def#margin": -1, "device": str(DEVICE)}
    with (
        patch.object(clms_monai.PyramidNet, "forward", count_and_forward),
        patch("clms_monai.methods.alignment._MIN_SCORE_GAIN", -1),
        allow_allocator_tuning(),
    ):
        seconds = measure_seconds(lambda: clms_monai.adapt(model=model, data=data, output=output, **options))
    for phase, seconds_per_slice in _time_full_size_slice().items():
        seconds += slice_counts[phase] * seconds_per_slice
    return {
        "seconds": seconds,
        "training_slice_count": slice_counts["training"],
        "inference_slice_count": slice_counts["inference"],
    }


def _time_full_size_slice() -> dict[str, float]:
    """Return the seconds that DeepLabV2 takes for one 384×384 slice in `training` and in `inference`."""
    network = move_to_device(clms_monai.DeepLabV2(), DEVICE)
    images = torch.rand(4, 1, 384, 384, device=DEVICE)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    update = Update(optimizer, lambda batch: {"mean": network(batch["image"]).mean()})
    repeat_count = 1 if DEVICE.type == "cpu" else 5
    with accelerate(network):
        training_seconds = measure_seconds(lambda: apply_update(update, {"image": images}, device=DEVICE), repeat_count)
    with torch.no_grad(), autocast(DEVICE), accelerate(network.eval(), frozen=True):
        inference_seconds = measure_seconds(lambda: network(images), repeat_count)
    return {"training": training_seconds / len(images), "inference": inference_seconds / len(images)}


def measure_peak_gflops() -> dict[str, float]:
    """Return PyTorch's rate in a large matrix product or in a large convolution, whichever is higher."""
    size = 2048 if DEVICE.type == "cpu" else 8192
    matrix = torch.rand(size, size, device=DEVICE)
    if has_native_bfloat16(DEVICE):
        matrix = matrix.bfloat16()
    convolution = move_to_device(nn.Conv2d(512, 512, 3, padding=1), DEVICE)
    images = torch.rand(size // 2048, 512, 64, 64, device=DEVICE).contiguous(memory_format=torch.channels_last)
    with torch.no_grad(), autocast(DEVICE):
        matrix_rate = size**3 / measure_seconds(lambda: matrix @ matrix, repeat_count=3)
        convolution_rate = images.numel() * 512 * 9 / measure_seconds(lambda: convolution(images), repeat_count=3)
    return {"gflops": 2 * max(matrix_rate, convolution_rate) / 1e9}  # a multiply-add is two operations


def time_method_steps(model: str, data: str) -> dict[str, dict[str, float]]:
    """Return the shortest step of each method's last training stage, on four central slices at batch size 4."""
    (scan,) = ScanLoader(clms_monai.load_model(model)).load_labelled(find_cases(data)[:1])
    tags = torch.ones(4, 1, dtype=torch.bool)
    scan = replace(scan, image=scan.image[..., 8:12], label=scan.label[..., 8:12], tags=tags)
    parts = clms_monai.ShapeParts(channels=1, classes=1, grid=[24, 64, 64], widths=[8, 16, 32])
    parts = move_to_device(parts, DEVICE)
    step_seconds = {}
    for name in METHODS:
        initial_model = clms_monai.load_model(model, device=DEVICE)
        sampler = create_sampler(initial_model.spec, [scan], DEVICE)
        validator = clms_monai.Judge().create_validator(
            copy.deepcopy(initial_model), sampler, max_windows=scan.slice_count, use_labels=False
        )
        context = Context(initial_model=initial_model, scans=sampler, source=sampler, validator=validator, parts=parts)
        timer = StepTimer()
        trainer = create_trainer(_create_compact_method(name), context, RunSettings(device=DEVICE, handlers=[timer]))
        with allow_allocator_tuning():
            run_trainer(trainer)
        step_seconds[name] = min(timer.get_last_stage_durations())
    return {"step_seconds": step_seconds}


def _create_compact_method(name: str) -> Method:
    method_class = get_method_class(name)
    settings = {**method_class.compact, "steps": 4, "batch_size": 4}
    if name == "clms":
        settings["patch_size"] = 64
        for generator_name in ("to_canonical", "to_target"):
            settings[generator_name] = clms_monai.Generator(widths=[16, 32, 64, 64, 64])
    return method_class(**settings)


def time_volume_prediction(network_name: str, output: str) -> dict[str, float]:
    """Time `SegmentationModel.predict` on a 3D volume, and save the label map in the directory `output`."""
    model = _wrap_network(network_name)
    volume = volume_inputs.create_volume()
    seconds = measure_seconds(lambda: model.predict(volume), repeat_count=2)
    np.save(Path(output) / "labels.npy", model.predict(volume).numpy())
    return {"seconds": seconds}


def time_volume_adaptation_step(network_name: str, method: str) -> dict[str, float]:
    """Return the median time of a training step of `adapt_model` on a 3D volume."""
    with time_steps() as timer:
        clms_monai.adapt_model(
            _wrap_network(network_name),
            [volume_inputs.create_volume()],
            method=method,
            steps=volume_inputs.STEP_COUNT,
            batch_size=volume_inputs.BATCH_SIZE,
            judge=False,
        )
    return {"seconds": median(timer.get_last_stage_durations())}


def _wrap_network(name: str) -> clms_monai.SegmentationModel:
    return clms_monai.SegmentationModel.from_module(
        volume_inputs.create_network(name),
        spatial_dims=3,
        patch_size=volume_inputs.PATCH_SIZE,
        class_names=["foreground"],
    )
