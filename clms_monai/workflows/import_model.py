"""`clms import`: write a model directory from nnU-Net results, a third-party bundle or a weights file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from clms_monai.bundle.config_items import IMPORTED_ITEMS_ID, build_item
from clms_monai.bundle.config_json import resolve_to_json
from clms_monai.bundle.metadata import IMPORTED, NEWEST_WEIGHTS
from clms_monai.bundle.scripts import import_scripts
from clms_monai.bundle.tasks import find_task_bundle, is_shipped_bundle, read_bundle_config
from clms_monai.bundle.writer import create_model_metadata, create_site_entry, describe_numbered_channels, save_model
from clms_monai.errors import InputError
from clms_monai.interop.monai_bundle.config import extract_inference_items, read_config
from clms_monai.interop.monai_bundle.description import build_component, count_output_channels, describe_bundle
from clms_monai.interop.monai_bundle.source import BundleSource, find_bundle_root, read_source
from clms_monai.interop.nnunet.description import describe_results
from clms_monai.interop.nnunet.results import find_results_files, is_nnunet_results
from clms_monai.interop.state_dict import StateDict, load_weights
from clms_monai.io.tensors import copy_weights
from clms_monai.io.writing import hash_file
from clms_monai.redaction import get_logger
from clms_monai.runtime.hashing import compute_fingerprint
from clms_monai.workflows.output_guard import is_finished, lock_model_output, validate_output_directory

logger = get_logger(__name__)

DEFAULT_SITE = "source"
# An imported model defines everything that is specific to a task, so it can use any task's other configs.
_TEMPLATE_TASK = "prostate"
_CREDIT_KEYS = ("name", "authors", "copyright", "references")


@dataclass(frozen=True)
class _ModelFiles:
    """The JSON files of a model directory, and the bundle from which its other files are copied."""

    template_bundle: Path
    inference: dict[str, Any]
    metadata: dict[str, Any]
    record: dict[str, Any]


@dataclass(frozen=True)
class ImportedModel:
    """Everything that a new model directory holds. `copied_files` are keyed by their paths in it."""

    files: _ModelFiles
    state_dict: StateDict
    copied_files: dict[str, Path] = field(default_factory=dict)


def import_model(
    *,
    model: Path,
    output: Path,
    config: Path | None = None,
    weights: Path | None = None,
    task: str | None = None,
    size: int | None = None,
    classes: list[str] | None = None,
    site: str | None = None,
    folds: list[str] | None = None,
    base_trainer: str | None = None,
) -> Path:
    """Write a model directory from nnU-Net results, a MONAI bundle or a weights file, and return `output`.

    Args:
        model: an nnU-Net results directory, a bundle directory or a weights file.
        output: the model directory to write.
        config: a MONAI config with `network_def`. The default is the bundle's inference config.
        weights: the bundle's weights file. The default is the file that its config loads.
        task: for a config without preprocessing, the task whose `paper` recipe the model was trained with.
        size: with `task`, the side length to which slices were resized.
        classes: the names of the foreground classes. The default is in the bundle's metadata.
        site: the name of the site that trained the model. The default is `source`.
        folds: the nnU-Net folds whose logits are averaged. The default is every numbered fold, or else `all`.
        base_trainer: for a custom nnU-Net trainer, the standard trainer that builds the same network.
    """
    validate_output_directory(output, may_be_model=True)
    if model.is_dir() and output.resolve().is_relative_to(model.resolve()):
        raise InputError(f"{output}: is in the model that is being imported. Choose another output directory.")
    if config is None and is_nnunet_results(model):
        _validate_unused_options(model, "an nnU-Net model", weights=weights, task=task, size=size, classes=classes)
        imported_model = read_nnunet_model(model, folds=folds, base_trainer=base_trainer)
    else:
        _validate_unused_options(model, "not read as an nnU-Net model", folds=folds, base_trainer=base_trainer)
        imported_model = read_bundle_model(model, config=config, weights=weights, task=task, size=size, classes=classes)
    save_imported_model(imported_model, output, site or DEFAULT_SITE)
    logger.info("It segments: %s. Model: %s", ", ".join(imported_model.files.record["classes"]), output)
    return output


def read_nnunet_model(model: Path, *, folds: list[str] | None = None, base_trainer: str | None = None) -> ImportedModel:
    """Read and validate an nnU-Net model. The arguments are those of `import_model`."""
    results_files = find_results_files(model, folds)
    description = describe_results(results_files, base_trainer=base_trainer)
    checkpoint_names = [f"{path.parent.name}/{path.name}" for path in results_files.checkpoints.values()]
    logger.info(
        "Using nnU-Net's %s, from %s. Its input channels, in order: %s.",
        description.record["nnunet"]["configuration"],
        ", ".join(checkpoint_names),
        ", ".join(description.channel_names),
    )
    template_bundle = find_task_bundle(_TEMPLATE_TASK)
    record = {"task": IMPORTED, **description.record}
    input_shape = [record["in_channels"], *record["patch_size"]]
    metadata = _create_metadata(template_bundle, record["classes"], input_shape, description.out_channels)
    inference = read_bundle_config(template_bundle, "inference.json") | description.definitions
    return ImportedModel(_ModelFiles(template_bundle, inference, metadata, record), description.state_dict)


def read_bundle_model(
    model: Path,
    *,
    config: Path | None = None,
    weights: Path | None = None,
    task: str | None = None,
    size: int | None = None,
    classes: list[str] | None = None,
) -> ImportedModel:
    """Read and validate a MONAI bundle or a weights file. The arguments are those of `import_model`."""
    if size is not None and task is None:
        raise InputError(f"size={size} applies only with task. A bundle's own preprocessing sets the size.")
    root = find_bundle_root(model, config)
    with import_scripts(root):
        source = read_source(model, config, weights)
        items = extract_inference_items(source.config, source.config_path, root)
        _validate_task(source, task)
        if task is None:
            files = _describe_bundle(source, items, classes)
        else:
            files = _describe_network(source, items, task, size, classes)
        network = build_item(files.inference, "network_def")
    load_weights(network, source.state_dict, source.weights_path)

    copied_files = {}
    if "scripts" in str(items):
        copied_files = {path.relative_to(root).as_posix(): path for path in sorted(root.glob("scripts/**/*.py"))}
    if model.is_dir() and (model / "LICENSE").is_file():
        copied_files["LICENSE"] = model / "LICENSE"
    return ImportedModel(files, copy_weights(network), copied_files)


def save_imported_model(model: ImportedModel, output: Path, site: str = DEFAULT_SITE) -> None:
    """Write the model directory `output`, unless it already holds this model."""
    files = model.files
    script_hashes = [hash_file(path) for name, path in model.copied_files.items() if name != "LICENSE"]
    job = compute_fingerprint([files.inference, files.record, [site], script_hashes], model.state_dict.values())
    with lock_model_output(output):
        if not is_finished(output, job):
            save_model(
                output,
                record=_create_record(files, [site], job),
                configs={"inference.json": files.inference, "metadata.json": files.metadata},
                weights={**model.copied_files, NEWEST_WEIGHTS: model.state_dict},
                copy_from=files.template_bundle,
            )


def _validate_unused_options(model: Path, description: str, **options: Any) -> None:
    if given_names := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{model}: is {description}, so {' and '.join(given_names)} would not be used.")


def _validate_task(source: BundleSource, task: str | None) -> None:
    has_preprocessing = "preprocessing" in source.config
    if has_preprocessing and task is not None:
        raise InputError(f"{source.config_path}: has its own preprocessing, so task={task!r} would not be used.")
    if not has_preprocessing and task is None:
        raise InputError(
            f"{source.config_path}: has no preprocessing. Give the task whose `paper` recipe trained the model."
        )


def _create_record(files: _ModelFiles, site_names: list[str], job: str) -> dict[str, Any]:
    site = create_site_entry(
        site_names, method="import", cases=0, outcome="Imported.", seed=0, settings={}, signature=None
    )
    defaults: dict[str, Any] = {"preset": IMPORTED, "recipe": IMPORTED, "label_map": None, "summary": {}}
    return {
        **defaults,
        **files.record,
        "job": job,
        "own_bundle": not is_shipped_bundle(files.template_bundle),
        "sites": [site],
    }


def _create_inference_config(template_bundle: Path, items: dict[str, Any]) -> dict[str, Any]:
    template = read_bundle_config(template_bundle, "inference.json")
    return {**template, IMPORTED_ITEMS_ID: items, "network_def": f"@{IMPORTED_ITEMS_ID}::network_def"}


def _create_metadata(
    template_bundle: Path, class_names: list[str], input_shape: list[int], output_channels: int
) -> dict[str, Any]:
    metadata = create_model_metadata(
        template_bundle, class_names, input_shape=input_shape, out_channels=output_channels
    )
    metadata["task"] = "An imported segmentation model"
    metadata["name"] = "Imported model"
    metadata["description"] = "Imported with clms-monai."
    image_format = metadata["network_data_format"]["inputs"]["image"]
    image_format |= {"modality": "n/a", "value_range": [], **describe_numbered_channels(input_shape[0])}
    return metadata


def _describe_bundle(source: BundleSource, items: dict[str, Any], classes: list[str] | None) -> _ModelFiles:
    """Describe a model that has its own preprocessing, inferer and post-processing."""
    template_bundle = find_task_bundle(_TEMPLATE_TASK)
    metadata_path = source.root / "configs" / "metadata.json"
    source_metadata = read_config(metadata_path, source.root) if metadata_path.is_file() else {}
    description = describe_bundle(items, source_metadata, classes, source.config_path)
    class_names = description.record["classes"]
    metadata = _create_metadata(template_bundle, class_names, description.input_shape, description.output_channels)
    metadata |= {key: source_metadata[key] for key in _CREDIT_KEYS if key in source_metadata}
    inference = _create_inference_config(template_bundle, items) | description.definitions
    return _ModelFiles(template_bundle, inference, metadata, description.record)


def _describe_network(
    source: BundleSource, items: dict[str, Any], task: str, size: int | None, classes: list[str] | None
) -> _ModelFiles:
    """Describe a bare 2D network, with the preprocessing of the task's `paper` recipe and `full` preset."""
    bundle = find_task_bundle(task)
    train = read_bundle_config(bundle, "train.json")
    train |= {"recipe_def": train["recipes"]["paper"], "preset_def": train["presets"]["full"]}
    channels = read_bundle_config(bundle, "metadata.json")["network_data_format"]["inputs"]["image"]["num_channels"]
    classes = classes or train["classes"]
    train |= {"channels": channels, "classes": classes}
    if size is not None:
        train["size"] = size
    parser = ConfigParser(train)
    inference = _create_inference_config(bundle, items)
    inference |= {item_id: resolve_to_json(parser, item_id) for item_id in ("size", "preprocessing")}
    shape = [inference["size"]] * 2
    network = build_component(inference, "network_def", source.config_path)
    output_channels = count_output_channels(network, [channels, *shape], source.config_path)
    if max(output_channels - 1, 1) != len(classes):
        raise InputError(
            f"{source.weights_path}: has {output_channels} output channels, which do not fit classes={classes}."
        )
    record = {
        "task": train["training"]["facts"]["task"],
        "classes": classes,
        "activation": "sigmoid" if output_channels == 1 else "softmax",
        "flips": train["flips"],
        "preset": "full",
        "recipe": "paper",
        "spatial_dims": 2,
        "in_channels": channels,
        "patch_size": shape,
        "intensity_range": "unit",
        "label_map": resolve_to_json(parser, "label_map"),
    }
    metadata = create_model_metadata(bundle, classes, input_shape=[channels, *shape], out_channels=output_channels)
    return _ModelFiles(bundle, inference, metadata, record)
