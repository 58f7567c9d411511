"""The full workflow on generated phantoms: train at one site, adapt to another, and score both models."""

from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.config.commands import adapt, evaluate, predict, train
from clms_monai.errors import InputError, create_unknown_name_error
from clms_monai.io import Case, atomic_path, find_cases
from clms_monai.phantoms import PHANTOM_MODULES
from clms_monai.phantoms.base import PhantomDataset
from clms_monai.redaction import get_logger
from clms_monai.reporting.adaptation import write_comparison_figure
from clms_monai.reporting.adaptation_examples import create_example, find_example_slice, predict_labels
from clms_monai.workflows.output_guard import ADVICE, stage_files, validate_output_directory
from clms_monai.workflows.scan_loading import ScanLoader

logger = get_logger(__name__)

_NARROW_UNET = {
    "_target_": "clms_monai.BatesonUNet",
    "widths": [8, 16, 32, 32],
    "in_channels": "@in_channels",
    "out_channels": "@out_channels",
}
# Changes to the compact preset, by which each task trains from random weights in half a minute.
_PRESET_OVERRIDES: dict[str, dict[str, Any]] = {
    "prostate": {"network#stages": 2},
    "polyp": {"network#stages": 2},
    "fundus": {"size": 128, "classifier#window": 96, "classifier#stages": 2, "classifier#steps": 80},
    "spine": {"network": _NARROW_UNET, "lr": 1e-2},
    "cardiac": {"network": _NARROW_UNET | {"widths": [8, 16, 32, 64, 64]}, "lr": 5e-3, "steps": 300},
}


def get_phantom_dataset(task: str) -> PhantomDataset:
    """Return the generator of the phantoms of `task`."""
    if task not in PHANTOM_MODULES:
        raise create_unknown_name_error("task", task, list(PHANTOM_MODULES))
    return import_module(f"clms_monai.phantoms.{PHANTOM_MODULES[task]}").PHANTOMS


def get_demo_train_options(task: str) -> dict[str, Any]:
    """Return the options of `train` that suit a task's phantoms."""
    preset = {"size": 64, "window": 64, "lr": 2e-3, "steps": 150, **_PRESET_OVERRIDES[task]}
    options = {"task": task, "preset": "compact", "recipe": "paper", "pretrained": False}
    return options | {f"presets#compact#{key}": value for key, value in preset.items()}


def demo(
    *, task: str = "prostate", output: str | Path | None = None, seed: int = 0, device: str | None = None
) -> pd.DataFrame:
    """Run the demo in `output`, by default a new directory in the current one.

    Returns:
        The mean Dice and median ASD before and after adaptation.
    """
    phantom_dataset = get_phantom_dataset(task)
    source, target = phantom_dataset.sites
    output_directory = _claim_output(Path(output).expanduser() if output else None, task, seed)
    logger.info("1/4 Generating phantoms of two sites in %s.", output_directory)
    data = phantom_dataset.write(output_directory / "phantoms", seed=seed)
    logger.info("2/4 Training at %s.", source)
    common_options: dict[str, Any] = {"data": data, "seed": seed, "device": device}
    train_options = get_demo_train_options(task) | common_options
    models = {"before": train(site=source, output=output_directory / "source_model", **train_options)}

    logger.info("3/4 Adapting to %s, without its labels.", target)
    models["after"] = adapt(
        model=models["before"], site=target, output=output_directory / "adapted_model", **common_options
    )
    logger.info("4/4 Segmenting and scoring %s.", target)
    masks = [
        predict(model=model, data=data, site=target, output=output_directory / name, device=device)
        for name, model in models.items()
    ]
    cases = evaluate(predictions=masks, data=data, site=target, output=output_directory / "evaluation", device=device)
    unit = "mm" if "asd_mm" in cases else "px"
    table = cases.groupby("model", sort=False).agg({"dice": "mean", f"asd_{unit}": "median"})

    with stage_files(output_directory, owner="demo", is_claimed=True) as staging_directory:
        _write_example_figure(
            staging_directory / "demo.png", ModelFolder(models["after"]), find_cases(data, site=target)[-1]
        )
    logger.info("\n%-20s  Mean Dice  Median ASD (%s)", f"Phantoms of {target}", unit)
    for name, dice, distance in table.itertuples():
        logger.info("%-20s  %9.3f  %15.2f", f"{name} adaptation", dice, distance)
    logger.info(
        "\nFigure: %s\nReport: %s", output_directory / "demo.png", output_directory / "evaluation" / "report.html"
    )
    return table


def _claim_output(output: Path | None, task: str, seed: int) -> Path:
    """Return a directory that holds only this demo. Git ignores it, so that phantoms never mix with real scans."""
    candidates = (Path("clms_demo" if index == 1 else f"clms_demo_{index}") for index in count(1))
    output_directory = output or next(path for path in candidates if not path.exists())
    validate_output_directory(output_directory)
    marker_path = output_directory / ".gitignore"
    marker_text = f"# Phantoms of `clms demo --task {task}`, seed {seed}.\n*\n"
    if not marker_path.is_file() or marker_path.read_text(encoding="utf-8", errors="replace") != marker_text:
        if output_directory.exists() and any(output_directory.iterdir()):
            raise InputError(f"{output_directory}: holds something other than this demo. {ADVICE}")
        with atomic_path(marker_path) as temporary_path:
            temporary_path.write_text(marker_text, encoding="utf-8")
    return output_directory


def _write_example_figure(path: Path, model: ModelFolder, case: Case) -> None:
    initial_model, adapted_model = map(model.load_model, model.metadata.sites)
    (scan,) = ScanLoader(initial_model).load_labelled([case], label_map=model.metadata.label_map)
    assert scan.label is not None
    initial_labels = predict_labels(initial_model, scan)
    adapted_labels = predict_labels(adapted_model, scan)
    example = create_example(scan, adapted_model, initial_labels, adapted_labels)
    label = scan.label[0, ..., find_example_slice(initial_labels, adapted_labels)].numpy()
    panels = {name: getattr(example, name) for name in ("scan", "canonical", "before", "after")}
    write_comparison_figure(path, **panels, label=label, title="A generated phantom from the new site")
