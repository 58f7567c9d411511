"""`clms predict` against `nnUNetv2_predict`, as whole processes with the same folds, mirroring and step."""

import os
import resource
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

import nibabel as nib
import numpy as np
import psutil

# Stock nnU-Net allocates 21 GB of logits for the large scan, so it is stopped here, and its figures are lower bounds.
STOCK_MEMORY_LIMIT_GB = 12
_POLL_SECONDS = 0.25


def measure_command(*command, environment=None):
    """Return the wall time, the CPU time and the peak of the summed proportional set sizes of a process tree."""
    peak_gb = 0.0
    usage_before = resource.getrusage(resource.RUSAGE_CHILDREN)
    start_time = time.perf_counter()
    with TemporaryFile("w+") as log:
        root = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=os.environ | (environment or {}))
        while peak_gb < STOCK_MEMORY_LIMIT_GB and root.poll() is None:
            with suppress(psutil.Error):
                processes = [root, *root.children(recursive=True)]
                peak_gb = max(peak_gb, sum(process.memory_full_info().pss for process in processes) * 1e-9)
            time.sleep(_POLL_SECONDS)
        was_stopped = root.poll() is None
        if was_stopped:
            for process in [*root.children(recursive=True), root]:
                process.kill()
        if root.wait() and not was_stopped:
            log.seek(0)
            raise RuntimeError(log.read())
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "seconds": time.perf_counter() - start_time,
        "cpu_seconds": usage.ru_utime + usage.ru_stime - usage_before.ru_utime - usage_before.ru_stime,
        "peak_gb": peak_gb,
        "was_stopped": was_stopped,
    }


def measure_predictions(results, scans, output):
    """Predict `scans` with stock nnU-Net into `output/stock`, and with `clms` into `output/clms`."""
    device = os.environ["BENCH_DEVICE"]
    trainer, plans, configuration = results.name.split("__")
    stock = measure_command(
        Path(sys.executable).with_name("nnUNetv2_predict"),
        *("-i", scans, "-o", output / "stock", "-device", device.partition(":")[0], "-f", "all"),
        *("-d", results.parent.name, "-tr", trainer, "-p", plans, "-c", configuration),
        environment={"nnUNet_results": str(results.parents[1])},
    )
    actual = measure_command(
        *(sys.executable, "-m", "clms_monai", "predict", "--review", "false", "--report", "false"),
        *("--model", results, "--data", scans, "--output", output / "clms", "--device", device),
    )
    return stock, actual


def write_model(directory, *, spacing, class_count):
    """Write a narrow `3d_fullres` model of five stages, with random weights and without mirroring."""
    from tests.interop.nnunet.factories import create_configuration, create_dataset, create_plans, write_results

    configuration = create_configuration(patch_size=(16, 64, 64), spacing=spacing)
    configuration["architecture"]["arch_kwargs"] |= {
        "n_stages": 5,
        "features_per_stage": [16, 32, 64, 96, 128],
        "kernel_sizes": [[3, 3, 3]] * 5,
        "strides": [[1, 1, 1], [2, 2, 2], [2, 2, 2], [1, 2, 2], [1, 2, 2]],
        "n_conv_per_stage": [2] * 5,
        "n_conv_per_stage_decoder": [2] * 4,
    }
    labels = {"background": 0} | {f"class_{value}": value for value in range(1, class_count + 1)}
    results = directory / "Dataset001_Tiny" / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    return write_results(results, create_plans({"3d_fullres": configuration}), create_dataset(labels))


def write_scans(directory, *, shape, spacing, count):
    """Write `count` int16 scans of an ellipsoid in noise, without a margin of zeros that nnU-Net would crop."""
    directory.mkdir(parents=True)
    axes = np.meshgrid(*(np.linspace(-1, 1, length, dtype=np.float32) for length in shape), indexing="ij", sparse=True)
    is_inside = sum(axis**2 for axis in axes) < 0.5
    for index in range(count):
        image = np.random.default_rng(index).integers(1, 20, shape, dtype=np.int16)
        image[is_inside] += 200
        nib.save(nib.Nifti1Image(image, np.diag([*spacing, 1])), directory / f"case{index}_0000.nii.gz")
    return directory


def nnunet(inputs):
    if not find_spec("nnunetv2"):
        return
    root = inputs.root / "nnunet"
    results = write_model(root, spacing=(7.7, 4.0, 4.0), class_count=4)
    scans = write_scans(root / "scans", shape=(256, 256, 30), spacing=(1.5, 1.5, 7.7), count=10)
    stock, actual = measure_predictions(results, scans, root)
    stock_mask, mask = (nib.load(next(root.glob(f"{side}/case0*.nii.gz"))).get_fdata() for side in ("stock", "clms"))
    note = f"{np.mean(stock_mask == mask):.2%} of voxels agree; "
    note += f"CPU time {stock['cpu_seconds']:.0f} s / {actual['cpu_seconds']:.0f} s"
    yield "Predict 10 of 256×256×30, nnU-Net model, CLI", "stock nnU-Net", stock, actual, note


def nnunet_memory(inputs):
    if not find_spec("nnunetv2"):
        return
    root = inputs.root / "nnunet_memory"
    results = write_model(root, spacing=(6.0, 6.0, 6.0), class_count=100)
    scans = write_scans(root / "scans", shape=(512, 512, 400), spacing=(0.75, 0.75, 1.0), count=1)
    stock, actual = measure_predictions(results, scans, root)
    note = f"stock was stopped unfinished at {STOCK_MEMORY_LIMIT_GB} GB" if stock["was_stopped"] else ""
    yield "Predict 512×512×400 with 100 classes, nnU-Net model, CLI", "stock nnU-Net", stock, actual, note
