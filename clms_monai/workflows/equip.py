"""`equip`: train, at the source site, the parts that test-time adaptation needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from clms_monai.bundle.config_items import build_item
from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.bundle.writer import save_updated_model
from clms_monai.engine.running import create_sampler, create_trainer, run_trainer
from clms_monai.errors import NotApplicableError
from clms_monai.io.tensors import copy_weights
from clms_monai.methods.base import Context
from clms_monai.methods.tta_parts import ShapePartsTraining
from clms_monai.redaction import get_logger
from clms_monai.runtime.devices import move_to_device
from clms_monai.runtime.hashing import compute_fingerprint
from clms_monai.runtime.seeding import seeded_rng
from clms_monai.workflows.cohort import Cohort
from clms_monai.workflows.memory_advice import LOWER_BATCH_SIZE
from clms_monai.workflows.method_inputs import select_source_cases
from clms_monai.workflows.output_guard import is_finished, validate_distinct_models
from clms_monai.workflows.runner import Runner
from clms_monai.workflows.scan_loading import ScanLoader, list_scan_tensors

logger = get_logger(__name__)

_WEIGHTS_FILE = "models/parts.pt"
_PUBLISHED_SIZES = {"grid": [64, 256, 256], "widths": [16, 32, 64, 128]}
_COMPACT_SIZES = {"grid": [24, 64, 64], "widths": [8, 16, 32]}


def equip(
    *,
    model: str | Path,
    data: str | Path,
    output: str | Path,
    site: str | None = None,
    series: str | None = None,
    label_map: Mapping | str | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    tensorboard: bool = False,
) -> Path:
    """Write a copy of `model` that the method `tta` can adapt, and return its directory.

    `data` holds the source site's labelled scans. The other parameters are the options of `clms equip --help`.
    """
    stored_model = ModelFolder(model)
    runner = Runner(output=Path(output), seed=seed, device=device, tensorboard=tensorboard)
    validate_distinct_models(runner.output, stored_model.path)
    overrides = {key: value for key, value in {"steps": steps, "batch_size": batch_size}.items() if value is not None}
    cohort = Cohort(data=data, site=site, series=series, model_channel_count=stored_model.metadata.in_channels)
    with runner.open_output([LOWER_BATCH_SIZE]):
        _train_parts(stored_model, cohort, runner, label_map, overrides)
    return runner.output


def _train_parts(
    stored_model: ModelFolder,
    cohort: Cohort,
    runner: Runner,
    label_map: Mapping | str | None,
    overrides: dict[str, int],
) -> None:
    metadata = stored_model.metadata
    model = stored_model.load_model(metadata.sites[0])
    ShapePartsTraining.requirements.validate_model(model, "tta")
    if model.spec.intensity_range != "unit":
        raise NotApplicableError(
            f"{stored_model.path}: its preprocessing does not scale intensities to [-1, 1], as TTA's normaliser needs."
        )
    cases = select_source_cases(stored_model, cohort)
    loader = ScanLoader(model, runner.cache, metadata.class_values)
    scans = loader.load_labelled(cases, label_map=label_map or metadata.label_map)
    if any(scan.slice_count == 1 for scan in scans):
        raise NotApplicableError(f"{cohort.data}: holds 2D images, and TTA's shape prior is for volumes.")
    is_compact = metadata.preset == "compact"
    settings = ShapePartsTraining.get_default_settings(spatial_dims=2, compact=is_compact)
    settings |= {"patient_count": len({case.patient for case in cases}), **overrides}
    run_fingerprint = compute_fingerprint([stored_model.digest, settings, runner.seed], list_scan_tensors(scans))
    if is_finished(runner.output, run_fingerprint):
        logger.info("%s already holds this model.", runner.output)
        return
    module_config = {
        "_target_": "clms_monai.ShapeParts",
        "channels": model.spec.in_channels,
        "classes": model.spec.class_count,
        **(_COMPACT_SIZES if is_compact else _PUBLISHED_SIZES),
    }
    entry: dict[str, Any] = {"module": module_config, "weights": _WEIGHTS_FILE, "settings": settings}
    with seeded_rng(runner.seed):
        parts = move_to_device(build_item(entry, "module"), runner.device)
    context = Context(initial_model=model, scans=create_sampler(model.spec, scans, runner.device), parts=parts)
    run_trainer(create_trainer(ShapePartsTraining(**settings), context, runner.create_settings(run_fingerprint)))
    save_updated_model(
        stored_model, runner.output, {_WEIGHTS_FILE: copy_weights(parts)}, job=run_fingerprint, parts=entry
    )
    runner.delete_checkpoints(run_fingerprint)
    logger.info("Model, with the parts for the method tta: %s", runner.output)
