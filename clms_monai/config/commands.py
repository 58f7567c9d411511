"""The commands as Python functions. Each validates its options, then runs a bundle's config or calls a workflow.

The functions take the options that `clms COMMAND --help` lists. Those that run a config also take its other items,
such as `**{"presets#full#size": 256}`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from clms_monai.bundle import loading
from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.bundle.tasks import find_model_bundle, find_task_bundle
from clms_monai.config.bundle_config import BundleConfig, unwrap_error
from clms_monai.config.options import CheckOptions, EquipOptions, ExportOptions, ImportOptions, PredictOptions
from clms_monai.errors import InputError
from clms_monai.models.model import SegmentationModel
from clms_monai.workflows.any_model import open_any_model
from clms_monai.workflows.memory_advice import translate_out_of_memory

PathLike = str | Path


def train(*, task: PathLike, data: PathLike, output: PathLike, **options: Any) -> Path:
    """Train a model on labelled scans, and return its directory."""
    return _run_config("train", find_task_bundle(task), {"data": data, "output": output, **options})


def adapt(*, model: PathLike, data: PathLike, output: PathLike, **options: Any) -> Path:
    """Adapt a model to unlabelled scans, and return the new model directory."""
    return _run_model_config("adapt", model, {"data": data, "output": output, **options})


def validate_adapt_options(*, model: PathLike, data: PathLike, output: PathLike, **options: Any) -> None:
    """Raise `InputError` for any option or override that `adapt` would reject, without reading `data`."""
    with _open_any_model(model) as stored_model:
        overrides = {"model": stored_model.path, "data": data, "output": output, **options}
        BundleConfig.load("adapt", find_model_bundle(stored_model), overrides).initialize()


def predict(*, model: PathLike, data: PathLike, output: PathLike, **options: Any) -> Path:
    """Write a mask for every case, and return their directory."""
    return _run_model_config("predict", model, {"data": data, "output": output, **options})


def load_model(path: PathLike, *, site: str | None = None, device: str | torch.device = "cpu") -> SegmentationModel:
    """Return the model in a model directory, an nnU-Net results directory or a third-party MONAI bundle.

    Its `predict` takes a scan as `read_image` returns it, because preprocessing needs the scan's geometry.

    Args:
        site: the site whose weights and translator are loaded; by default, the one that was added last.
    """
    with _open_any_model(path) as stored_model:
        return loading.load_model(stored_model.path, site=site, device=device)


def classify(*, model: PathLike, data: PathLike, output: PathLike, **options: Any) -> Path:
    """Write each image's probability of Plus disease and its vessel mask, and return their directory."""
    if not ModelFolder(_parse_model_path(model)).record["classifier"]:
        raise InputError(f"{model}: has no classifier. Training the task fundus makes one from a plus column.")
    return predict(model=model, data=data, output=output, **options)


def evaluate(
    *, predictions: PathLike | Sequence[PathLike], data: PathLike, output: PathLike, **options: Any
) -> pd.DataFrame:
    """Score masks against labels, and return a row per case and class."""
    # Scoring is the same for every task, and masks from other tools have no task.
    bundle_root = find_task_bundle("prostate")
    return _run_config("evaluate", bundle_root, {"predictions": predictions, "data": data, "output": output, **options})


# The workflows below are imported on use, so that no command waits for another's libraries.


def check(data: PathLike, **options: Any) -> pd.DataFrame:
    """Read all of `data` and print a table per site. Returns a row per case, or raises with every problem found."""
    from clms_monai.workflows.check import check

    values = CheckOptions.parse({"data": data, **options}).get_given_values()
    with _unwrap_errors():
        return check(**values)


def equip(*, model: PathLike, data: PathLike, output: PathLike, **options: Any) -> Path:
    """Write a copy of `model` that the method `tta` can adapt, and return its directory."""
    from clms_monai.workflows.equip import equip

    values = EquipOptions.parse({"model": model, "data": data, "output": output, **options}).get_given_values()
    with _unwrap_errors():
        return equip(**values)


def export(*, model: PathLike, output: PathLike, **options: Any) -> Path:
    """Write a site's state, by default the newest, for other programs, and return the output directory."""
    from clms_monai.workflows.export import export

    values = ExportOptions.parse({"model": model, "output": output, **options}).get_given_values()
    with _unwrap_errors():
        return export(**values)


def import_model(*, model: PathLike, output: PathLike, **options: Any) -> Path:
    """Make a model directory from nnU-Net results, a MONAI bundle or a weights file, and return it."""
    from clms_monai.workflows.import_model import import_model

    values = ImportOptions.parse({"model": model, "output": output, **options}).get_given_values()
    with _unwrap_errors():
        return import_model(**values)


def _parse_model_path(model: PathLike) -> Path:
    path = PredictOptions.parse_value("model", model)
    if path is None:
        raise InputError("model: is required.")
    return path


@contextmanager
def _open_any_model(model: PathLike, output: PathLike | None = None) -> Iterator[ModelFolder]:
    output_path = PredictOptions.parse_value("output", output)
    with _unwrap_errors(), open_any_model(_parse_model_path(model), output_path) as stored_model:
        yield stored_model


def _run_model_config(command: str, model: PathLike, overrides: dict[str, Any]) -> Any:
    with _open_any_model(model, overrides["output"]) as stored_model:
        return _run_config(command, find_model_bundle(stored_model), {"model": stored_model.path, **overrides})


def _run_config(command: str, bundle_root: Path, overrides: dict[str, Any]) -> Any:
    with _unwrap_errors():
        config = BundleConfig.load(command, bundle_root, overrides)
        config.initialize()
        return config.run()


@contextmanager
def _unwrap_errors() -> Iterator[None]:
    """Remove MONAI's wrappers from an exception, and add advice to an allocation failure outside a job."""
    with translate_out_of_memory(torch.device("cpu")):
        try:
            yield
        except RuntimeError as error:
            cause = unwrap_error(error)
            raise cause from cause.__cause__
