"""The groups of rows of the speed table. Each side of a row is measured in its own process."""

import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from time import perf_counter
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
import pandas as pd

from benchmarks.speed import library, nnunet, stock
from benchmarks.speed.inputs import LARGE_SCANS, SMALL_SCANS, THIN_SCANS, TRAINING_OPTIONS, Inputs, ScanSet
from benchmarks.speed.runner import Measurement, SpeedRunner, measure_process
from benchmarks.speed.volume_inputs import BATCH_SIZE, PATCH_SIZE, VOLUME_SHAPE
from clms_monai.bundle.tasks import find_task_bundle

UCL_SIZED_SCANS = ScanSet("ucl", (192, 192, 24), 10)  # as many slices as the training split of `ucl`
PUBLISHED_EPOCH_COUNT = 50
_BUNDLE_CONFIGS = {"train": "train.json", "predict": "inference.json", "evaluate": "evaluate.json"}


class Row(NamedTuple):
    job: str
    reference_name: str
    reference: Measurement
    actual: Measurement
    note: str = ""


def _replace_seconds(measurement: Measurement, key: str, divisor: float = 1) -> Measurement:
    """Return `measurement` with `measurement[key] / divisor` as the time that the table shows."""
    return measurement | {"seconds": measurement[key] / divisor}


def _measure_interfaces(
    runner: SpeedRunner,
    key: str,
    *,
    job: str,
    command: str,
    options: dict[str, Any],
    interfaces: Sequence[str],
    reference: Measurement,
    create_note: Callable[[Path], str] | None = None,
) -> Iterator[Row]:
    """Yield one row for `command` through each of `interfaces`.

    "Python" rows exclude the imports on both sides. "CLI" and "bundle" rows time whole processes.

    Args:
        create_note: is given the command's output directory.
    """
    for interface in interfaces:
        interface_key = f"{key}-{interface}"
        output_directory = runner.get_output_directory(interface_key) / "output"
        command_options = {**options, "device": runner.device, "output": output_directory}
        if interface == "Python":
            actual = runner.run_function(interface_key, library.time_command, command=command, **command_options)
            interface_reference = reference
        else:
            actual = runner.run_process(interface_key, *_build_command_line(interface, command, command_options))
            interface_reference = _replace_seconds(reference, "wall_seconds")
        note = create_note(output_directory) if create_note else ""
        yield Row(f"{job}, {interface}", "stock MONAI", interface_reference, actual, note)


def _build_command_line(interface: str, command: str, options: dict[str, Any]) -> list[object]:
    """Return Python's arguments for the interface "CLI" or "bundle"."""
    if interface == "CLI":
        arguments: list[object] = ["-m", "clms_monai", command]
    else:
        config_path = find_task_bundle(TRAINING_OPTIONS["task"]) / "configs" / _BUNDLE_CONFIGS[command]
        arguments = ["-m", "monai.bundle", "run", "--config_file", config_path]
        options = {name: value for name, value in options.items() if name != "task"}
    for name, value in options.items():
        arguments += [f"--{name}", value]
    return arguments


def measure_clms(runner: SpeedRunner) -> Iterator[Row]:
    peak_gflops = runner.run_function("peak", library.measure_peak_gflops)["gflops"]
    # At the published batch size of 4, the baseline needs more memory than most workstations have.
    batch_sizes = [1] if runner.device == "cpu" else [1, 4]
    step_count = 5 if runner.device == "cpu" else 20
    for batch_size in batch_sizes:
        flags = ["--batch", batch_size, "--steps", step_count, "--device", runner.device]
        baseline = runner.run_process(f"batch{batch_size}-baseline", "-m", "benchmarks.plain_clms", *flags)
        baseline = _replace_seconds(baseline, "seconds_per_step")
        actual = runner.run_process(f"batch{batch_size}", "-m", "benchmarks.iteration", *flags)
        note = f"{actual['gflops']:.0f} GFLOPS, {actual['gflops'] / peak_gflops:.0%} of the peak"
        job = f"CLMS iteration, batch {batch_size}"
        yield Row(job, "baseline", baseline, _replace_seconds(actual, "seconds_per_step"), note)
    actual = _replace_seconds(actual, "seconds_without_auxiliary")
    yield Row("The same without `--auxiliary`", "baseline", baseline, actual)

    actual = runner.run_function(
        "default",
        library.estimate_default_adaptation,
        model=runner.inputs.get_minimal_model(32),
        data=runner.inputs.get_manifest(UCL_SIZED_SCANS),
        output=runner.get_output_directory("default") / "model",
    )
    steps_per_epoch = UCL_SIZED_SCANS.case_count * UCL_SIZED_SCANS.shape[2] / batch_sizes[-1]
    published = {"seconds": baseline["seconds"] * PUBLISHED_EPOCH_COUNT * steps_per_epoch}
    note = (
        f"extrapolated: {actual['training_slice_count']} slices trained on, {actual['inference_slice_count']} segmented"
    )
    yield Row("Default adaptation, full size", f"baseline's {PUBLISHED_EPOCH_COUNT} epochs", published, actual, note)


def measure_training(runner: SpeedRunner) -> Iterator[Row]:
    for scans, interfaces in ((SMALL_SCANS, ["Python"]), (LARGE_SCANS, ["CLI", "bundle"])):
        options = {"data": runner.inputs.get_manifest(scans), "steps": 20, "batch_size": 8}
        stock_key = f"{scans.name}-stock"
        reference = runner.run_function(
            stock_key,
            stock.time_training,
            model=runner.inputs.get_compact_model(),
            output=runner.get_output_directory(stock_key),
            patch_size=128,
            **options,
        )
        yield from _measure_interfaces(
            runner,
            scans.name,
            job=f"Train {options['steps']} steps on {scans}",
            command="train",
            options={**TRAINING_OPTIONS, **options, "preset": "compact"},
            interfaces=interfaces,
            reference=reference,
        )


def measure_prediction(runner: SpeedRunner) -> Iterator[Row]:
    yield from _measure_prediction_rows(runner, SMALL_SCANS, "compact", ["Python", "CLI"])
    yield from _measure_prediction_rows(runner, LARGE_SCANS, "compact", ["Python", "CLI", "bundle"])
    yield from _measure_prediction_rows(runner, LARGE_SCANS, "compact", ["Python"], review=True)
    yield from _measure_prediction_rows(runner, THIN_SCANS, "full", ["Python"])


def _measure_prediction_rows(
    runner: SpeedRunner, scans: ScanSet, preset: str, interfaces: Sequence[str], *, review: bool = False
) -> Iterator[Row]:
    model = runner.inputs.get_compact_model() if preset == "compact" else runner.inputs.get_full_model()
    options = {"model": model, "data": runner.inputs.get_manifest(scans)}
    stock_key = f"{scans.name}-stock"
    stock_directory = runner.get_output_directory(stock_key)
    reference = runner.run_function(stock_key, stock.time_prediction, output=stock_directory, **options)

    def format_mask_dice(output_directory: Path) -> str:
        stock_mask = np.asarray(nib.load(stock_directory / "case0.nii.gz").dataobj) > 0
        mask = np.asarray(nib.load(output_directory / "case0.nii.gz").dataobj) > 0
        return f"Dice of the two masks {2 * (stock_mask & mask).sum() / (stock_mask.sum() + mask.sum()):.3f}"

    job = f"Predict {scans}, `{preset}`"
    yield from _measure_interfaces(
        runner,
        f"{scans.name}-review" if review else scans.name,
        job=f"{job}, with review scores and report" if review else job,
        command="predict",
        options={**options, "review": review, "report": review},
        interfaces=interfaces,
        reference=reference,
        create_note=format_mask_dice if preset == "compact" and not review else None,  # the full model is untrained
    )


def measure_evaluation(runner: SpeedRunner) -> Iterator[Row]:
    yield from _measure_evaluation_rows(runner, SMALL_SCANS, ["Python"])
    yield from _measure_evaluation_rows(runner, LARGE_SCANS, ["Python", "CLI", "bundle"])


def _measure_evaluation_rows(runner: SpeedRunner, scans: ScanSet, interfaces: Sequence[str]) -> Iterator[Row]:
    options = {"data": runner.inputs.get_manifest(scans), "predictions": runner.inputs.get_predictions(scans)}
    reference = runner.run_function(f"{scans.name}-stock", stock.time_evaluation, **options)

    def format_largest_difference(output_directory: Path) -> str:
        scores = pd.read_csv(output_directory / "cases.csv")[["dice", "asd_mm", "hd95_mm"]]
        return f"largest difference {np.abs(scores.to_numpy() - reference['scores']).max():.0e}"

    yield from _measure_interfaces(
        runner,
        scans.name,
        job=f"Evaluate {scans}",
        command="evaluate",
        options={**options, "report": False},
        interfaces=interfaces,
        reference=reference,
        create_note=format_largest_difference,
    )


def measure_dicom(runner: SpeedRunner) -> Iterator[Row]:
    for slice_count in (30, 300):
        directory = runner.inputs.get_dicom_series(slice_count)
        reference, actual = (
            runner.run_function(
                f"{slice_count}-{reader}", library.time_dicom_reader, directory=directory, reader=reader
            )
            for reader in ("simpleitk", "clms_monai")
        )
        yield Row(f"Read {slice_count} DICOM files of 512×512", "SimpleITK", reference, actual)


def measure_startup(runner: SpeedRunner) -> Iterator[Row]:
    def measure_faster_of_two(*arguments: str) -> Measurement:
        return min((measure_process(*arguments) for _ in range(2)), key=lambda measurement: measurement["seconds"])

    reference = runner.run_cached("monai", lambda: measure_faster_of_two("-c", "import monai"))
    actual = runner.run_cached("help", lambda: measure_faster_of_two("-m", "clms_monai", "--help"))
    yield Row("`clms --help`", "`import monai`", reference, actual)


def measure_server(runner: SpeedRunner) -> Iterator[Row]:
    if not find_spec("monailabel"):
        return
    scans = ScanSet("study", LARGE_SCANS.shape, case_count=2, distinct_count=1)
    manifest_path = runner.inputs.get_manifest(scans)
    model = runner.inputs.get_compact_model()
    scan_path = manifest_path.with_name("image0.nii.gz")
    server_directory = runner.get_output_directory("server")
    actual = runner.run_cached("server", lambda: _time_request(model, scan_path, server_directory, runner.device))
    reference = runner.run_function(
        "stock", stock.time_prediction, model=model, data=manifest_path, output=runner.get_output_directory("stock")
    )
    reference = _replace_seconds(reference, "seconds", scans.case_count)
    yield Row("Segment one large scan, server", "stock MONAI, no server", reference, actual)


def _time_request(model: Path, scan_path: Path, directory: Path, device: str) -> Measurement:
    """Start `clms serve` on a free local port, and time its second inference request for `scan_path`."""
    from monailabel.client import MONAILabelClient

    studies_directory = directory / "studies"
    studies_directory.mkdir()
    shutil.copy(scan_path, studies_directory / "scan.nii.gz")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = ["--model", model, "--studies", studies_directory, "--port", port, "--device", device]
    command = [sys.executable, "-u", "-m", "clms_monai", "serve", *map(str, flags)]
    with TemporaryFile("w+") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server:
        try:
            if not any("Serving" in line for line in server.stdout):
                log.seek(0)
                raise RuntimeError(f"{command} failed:\n{log.read()}")
            client = MONAILabelClient(f"http://127.0.0.1:{port}", tmpdir=str(directory))
            model_name = next(iter(client.info()["models"]))
            client.infer(model_name, "scan", {})
            start_time = perf_counter()
            client.infer(model_name, "scan", {})
            return {"seconds": perf_counter() - start_time}
        finally:
            server.terminate()


def measure_scaling(runner: SpeedRunner) -> Iterator[Row]:
    def measure_command(command: str, scans: ScanSet, **options: object) -> Measurement:
        key = f"{command}-{scans.case_count}"
        options |= {"data": runner.inputs.get_manifest(scans), "output": runner.get_output_directory(key) / "output"}
        return runner.run_function(key, library.time_command, command=command, tune_allocator=True, **options)

    minimal_network = {"preset": "compact", "presets#compact#size": 384, "presets#compact#network#stages": 1}
    options_by_command = {
        "train": {**minimal_network, **TRAINING_OPTIONS},
        "adapt": {"model": runner.inputs.get_minimal_model(384), "method": "tent", "report": False},
    }
    for command, options in options_by_command.items():
        measurements = []
        for case_count in (8, 80):
            scans = ScanSet(f"training{case_count}", (128, 128, 60), case_count)
            measurement = measure_command(command, scans, steps=12, batch_size=4, **options)
            measurements.append(_replace_seconds(measurement, "step_seconds"))
        yield Row(f"A step of `{command}` with 80 cases", "8 cases", *measurements)

    measurements = []
    for case_count in (4, 40):
        scans = ScanSet(f"prediction{case_count}", (256, 256, 30), case_count)
        measurement = measure_command("predict", scans, model=runner.inputs.get_minimal_model(32))
        measurements.append(_replace_seconds(measurement, "seconds", case_count))
    yield Row("A case of `predict` with 40 cases", "4 cases", *measurements)


def measure_methods(runner: SpeedRunner) -> Iterator[Row]:
    options = {"model": runner.inputs.get_compact_model(), "data": runner.inputs.get_manifest(SMALL_SCANS)}
    step_seconds = runner.run_function("steps", library.time_method_steps, **options)["step_seconds"]
    reference = {"seconds": step_seconds.pop("supervised")}
    for method, seconds in step_seconds.items():
        yield Row(f"A step of `{method}`, batch 4", "`supervised`", reference, {"seconds": seconds})


def measure_in_memory(runner: SpeedRunner) -> Iterator[Row]:
    volume_shape = "×".join(map(str, VOLUME_SHAPE))
    for network_name in ("SegResNet", "UNet"):
        measurements = []
        label_maps = []
        for key, side in ((f"{network_name}-stock", stock), (network_name, library)):
            directory = runner.get_output_directory(key)
            measurements.append(
                runner.run_function(key, side.time_volume_prediction, network_name=network_name, output=directory)
            )
            label_maps.append(np.load(directory / "labels.npy"))
        note = f"{np.mean(label_maps[0] == label_maps[1]):.2%} of voxels agree"
        yield Row(f"Predict {volume_shape} in memory, 3D `{network_name}`, Python", "stock MONAI", *measurements, note)

    note = f"{BATCH_SIZE} patches of {'×'.join(map(str, PATCH_SIZE))}"
    for method, reference_name, stock_function in (
        ("tent", "stock MONAI", stock.time_volume_tent_step),
        ("clms_plus", "stock MONAI, supervised", stock.time_volume_supervised_step),
    ):
        reference = runner.run_function(f"{method}-stock", stock_function, network_name="SegResNet")
        actual = runner.run_function(
            method, library.time_volume_adaptation_step, network_name="SegResNet", method=method
        )
        yield Row(f"A step of `{method}` in memory, 3D `SegResNet`, Python", reference_name, reference, actual, note)


def measure_nnunet(generate_rows: Callable[[Inputs], Iterator[tuple]], runner: SpeedRunner) -> Iterator[Row]:
    """Cache the rows of a function of `nnunet`, which writes its own inputs and measures both sides itself."""
    inputs = Inputs(runner.get_output_directory("rows"))
    for fields in runner.run_cached("rows", lambda: list(generate_rows(inputs))):
        yield Row(*fields)


GROUPS: dict[str, Callable[[SpeedRunner], Iterator[Row]]] = {
    "clms": measure_clms,
    "training": measure_training,
    "prediction": measure_prediction,
    "evaluation": measure_evaluation,
    "dicom": measure_dicom,
    "start": measure_startup,
    "server": measure_server,
    "scale": measure_scaling,
    "methods": measure_methods,
    "in_memory": measure_in_memory,
    "nnunet": partial(measure_nnunet, nnunet.nnunet),
    "nnunet_memory": partial(measure_nnunet, nnunet.nnunet_memory),
}
