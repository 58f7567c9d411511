"""Translating a results directory into the configs, record and weights of a model directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from clms_monai.error_messages import prefix_errors
from clms_monai.errors import InputError
from clms_monai.interop.nnunet.axes import to_slices_last, to_slices_last_axes
from clms_monai.interop.nnunet.checkpoint import Checkpoint, read_checkpoint
from clms_monai.interop.nnunet.component_filters import read_component_filters
from clms_monai.interop.nnunet.labels import Labels, parse_channel_names, parse_labels
from clms_monai.interop.nnunet.library import require_nnunet
from clms_monai.interop.nnunet.network import from_nnunet_weights
from clms_monai.interop.nnunet.plans import Plans, parse_plans
from clms_monai.interop.nnunet.results import ResultsFiles, read_results_json
from clms_monai.interop.nnunet.trainers import uses_batch_norm
from clms_monai.io.label_maps import IGNORE_LABEL
from clms_monai.transforms.label_analysis import has_laterality

_CHECKPOINT_STEMS = ("checkpoint_final", "checkpoint_best", "checkpoint_latest")
# Other entries may list the training cases or paths, which a model directory must not hold.
_DATASET_KEYS = (
    *("channel_names", "modality", "labels", "regions_class_order", "numTraining", "file_ending"),
    *("overwrite_image_reader_writer", "name", "licence", "license", "citation", "release"),
)
_PLANS_KEYS = (
    *("dataset_name", "plans_name", "original_median_spacing_after_transp", "original_median_shape_after_transp"),
    *("image_reader_writer", "transpose_forward", "transpose_backward", "configurations", "experiment_planner_used"),
    *("label_manager", "foreground_intensity_properties_per_channel", "foreground_intensity_properties_by_modality"),
)


@dataclass(frozen=True)
class NnunetDescription:
    """An nnU-Net model in the terms of a model directory.

    Attributes:
        definitions: `size`, `network_def`, `preprocessing`, `inferer` and `postprocessing`, for `inference.json`.
        record: entries of `model.json`. Under `nnunet` is what is needed to write a results directory again.
        state_dict: the weights of `network_def`.
    """

    definitions: dict[str, Any]
    record: dict[str, Any]
    state_dict: dict[str, Tensor]
    channel_names: list[str]
    out_channels: int


def describe_results(files: ResultsFiles, *, base_trainer: str | None = None) -> NnunetDescription:
    """Read and validate the model in `files`.

    Args:
        base_trainer: for a trainer that nnU-Net does not include, the one of nnU-Net's that builds the same network.
    """
    require_nnunet()
    plans_path = files.directory / "plans.json"
    dataset_path = files.directory / "dataset.json"
    plans_content = read_results_json(plans_path)
    dataset_content = read_results_json(dataset_path)
    checkpoints = _read_checkpoints(list(files.checkpoints.values()))
    first_path, first_checkpoint = next(iter(checkpoints.items()))
    with prefix_errors(dataset_path):
        labels = parse_labels(dataset_content)
        channel_names = parse_channel_names(dataset_content)
    with prefix_errors(plans_path):
        plans = parse_plans(plans_content, first_checkpoint.configuration)
        preprocessing = _describe_preprocessing(plans, len(channel_names))
    patch_size = to_slices_last(plans.configuration.patch_size)
    with prefix_errors(first_path):
        architecture = _describe_architecture(plans, uses_batch_norm(base_trainer or first_checkpoint.trainer_name))
        if not set(first_checkpoint.mirroring_axes) <= set(range(len(patch_size))):
            raise InputError(
                f"the mirroring axes {first_checkpoint.mirroring_axes} do not fit a {len(patch_size)}D network."
            )
    mirror_axes = to_slices_last_axes(first_checkpoint.mirroring_axes, len(patch_size))
    component_filters = read_component_filters(files.directory, list(files.checkpoints))

    arguments = {"architecture": architecture, "in_channels": len(channel_names), "out_channels": labels.out_channels}
    network_def, state_dict = _describe_network(checkpoints, arguments, plans_path)
    definitions = {
        "size": min(patch_size[:2]),
        "network_def": network_def,
        "preprocessing": preprocessing,
        "inferer": {
            "_target_": "clms_monai.NnunetInferer",
            "patch_size": patch_size,
            "mirror_axes": mirror_axes,
            "step_size": 0.5,
            "sw_batch_size": "@batch_size",
        },
        "postprocessing": _describe_postprocessing(labels, component_filters),
    }
    record = _describe_classes(labels, mirror_axes) | {
        "spatial_dims": len(patch_size),
        "in_channels": len(channel_names),
        "patch_size": patch_size,
        "intensity_range": "unknown",
        "nnunet": {
            "plans": {key: value for key, value in plans_content.items() if key in _PLANS_KEYS},
            "dataset": {key: value for key, value in dataset_content.items() if key in _DATASET_KEYS},
            "trainer_name": first_checkpoint.trainer_name,
            "checkpoint_name": first_path.stem if first_path.stem in _CHECKPOINT_STEMS else _CHECKPOINT_STEMS[0],
            "configuration": first_checkpoint.configuration,
            "mirroring_axes": list(first_checkpoint.mirroring_axes),
            "folds": list(files.checkpoints),
            "component_filters": component_filters,
            "network_arguments": arguments,
        },
    }
    return NnunetDescription(definitions, record, state_dict, channel_names, labels.out_channels)


def _read_checkpoints(paths: Sequence[Path]) -> dict[Path, Checkpoint]:
    checkpoints = {path: read_checkpoint(path) for path in paths}
    for path, checkpoint in checkpoints.items():
        for name in ("trainer_name", "configuration", "mirroring_axes"):
            actual = getattr(checkpoint, name)
            expected = getattr(checkpoints[paths[0]], name)
            if actual != expected:
                raise InputError(f"{path}: has {name}={actual}, but {paths[0].parent.name} has {expected}.")
    return checkpoints


def _describe_architecture(plans: Plans, batch_norm: bool) -> dict[str, Any]:
    architecture = plans.configuration.architecture.model_dump(exclude_unset=True)
    if batch_norm:
        architecture["arch_kwargs"]["norm_op"] = f"BatchNorm{len(plans.configuration.patch_size)}d"
        architecture["arch_kwargs"]["norm_op_kwargs"] = {"eps": 1e-5, "affine": True}
    return architecture


def _describe_network(
    checkpoints: dict[Path, Checkpoint], arguments: dict[str, Any], plans_path: Path
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config and the state dict of one fold's network, or of the `Ensemble` of several."""
    try:
        state_dicts = [from_nnunet_weights(item.weights, path, **arguments) for path, item in checkpoints.items()]
    except (AssertionError, TypeError, IndexError) as error:
        raise InputError(f"{plans_path}: its architecture cannot be built: {error}") from error
    member = {"_target_": "clms_monai.create_nnunet_network", **arguments}
    if len(state_dicts) == 1:
        return member, state_dicts[0]
    state_dict: dict[str, Tensor] = {}
    for index, weights in enumerate(state_dicts):
        state_dict |= {f"members.{index}.{name}": tensor for name, tensor in weights.items()}
    return {"_target_": "clms_monai.Ensemble", "members": [dict(member) for _ in state_dicts]}, state_dict


def _describe_preprocessing(plans: Plans, channel_count: int) -> dict[str, Any]:
    configuration = plans.configuration
    schemes = configuration.normalization_schemes
    if len(schemes) != channel_count:
        raise InputError(f"has {len(schemes)} normalization_schemes, but dataset.json has {channel_count} channel(s).")
    normalization = []
    for channel, scheme in enumerate(schemes):
        entry: dict[str, Any] = {"scheme": scheme, "use_mask": configuration.use_mask_for_norm[channel]}
        if scheme == "CTNormalization":
            entry["properties"] = plans.get_ct_properties(channel)
        normalization.append(entry)
    resampling = {
        name: {
            "function": getattr(configuration, f"resampling_fn_{name}"),
            "arguments": getattr(configuration, f"resampling_fn_{name}_kwargs").model_dump(exclude_unset=True),
        }
        for name in ("data", "seg", "probabilities")
    }
    return {
        "_target_": "clms_monai.NnunetPreprocessing",
        "reader": plans.image_reader_writer,
        "transpose_forward": plans.transpose_forward,
        "spacing": configuration.spacing,
        "normalization": normalization,
        "resampling": resampling,
    }


def _describe_postprocessing(labels: Labels, component_filters: Sequence[Sequence[int]]) -> dict[str, Any]:
    class_indices = [
        [index for index, value in enumerate(labels.values, start=1) if value in values] for values in component_filters
    ]
    return {
        "_target_": "clms_monai.NnunetPostprocessing",
        "activation": labels.activation,
        "class_values": labels.class_values,
        "component_filters": class_indices,
    }


def _describe_classes(labels: Labels, mirror_axes: Sequence[int]) -> dict[str, Any]:
    # The plans do not say which axis runs from left to right, so a class with laterality disables all flips.
    flips = [] if any(map(has_laterality, labels.names)) else [axis for axis in mirror_axes if axis < 2]
    return {
        "classes": labels.names,
        "class_values": labels.class_values,
        "activation": labels.activation,
        "flips": flips,
        "label_map": None if labels.ignore_value is None else {str(labels.ignore_value): IGNORE_LABEL},
    }
