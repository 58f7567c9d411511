"""Determining a bundle's inputs and outputs, by building its components and running its network."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from monai.inferers import SliceInferer
from monai.transforms import Activationsd, AsDiscreted, LoadImaged
from torch import nn

from clms_monai.bundle.config_items import IMPORTED_ITEMS_ID, build_item
from clms_monai.bundle.metadata import IMPORTED
from clms_monai.error_messages import prefix_errors
from clms_monai.errors import InputError
from clms_monai.interop.monai_bundle.config import COMPONENT_IDS
from clms_monai.interop.monai_bundle.label_values import measure_label_encoding
from clms_monai.interop.monai_bundle.readers import extract_reader_options
from clms_monai.interop.monai_bundle.steps import flatten_transforms
from clms_monai.networks.introspection import find_convolutions
from clms_monai.runtime.devices import is_out_of_memory

_BACKGROUND_NAMES = {"background", "bg", "everything else"}
_LABEL_KEYS = {"label", "labels", "seg", "mask", "gt"}
_PROBE_SIZE = 64


@dataclass(frozen=True)
class BundleDescription:
    """What a model directory stores about an imported bundle.

    Attributes:
        definitions: items of `inference.json`.
        record: entries of `model.json`.
        input_shape: a shape (channels, *spatial) that the network takes.
        output_channels: the number of channels in the network's output.
    """

    definitions: dict[str, Any]
    record: dict[str, Any]
    input_shape: list[int]
    output_channels: int


def describe_bundle(
    items: dict[str, Any], metadata: dict[str, Any], class_names: list[str] | None, path: Path
) -> BundleDescription:
    """Describe a bundle.

    Args:
        items: the result of `extract_inference_items`.
        metadata: the bundle's `metadata.json`, which may be empty.
        class_names: the foreground classes. By default, they are read from `metadata`.
        path: the config file, for error messages.
    """
    if missing_ids := [item_id for item_id in COMPONENT_IDS if item_id not in items]:
        raise InputError(f"{path}: has no {' and no '.join(missing_ids)}.")
    with prefix_errors(path):
        items, reader_options = extract_reader_options(items)
    network, preprocessing, inferer, postprocessing = (
        build_component({IMPORTED_ITEMS_ID: items}, f"{IMPORTED_ITEMS_ID}::{item_id}", path)
        for item_id in COMPONENT_IDS
    )
    convolutions = find_convolutions(network)
    if not convolutions:
        raise InputError(f"{path}: its network_def has no convolution, so its input shape is unknown.")
    first_weight = convolutions[0].get_parameter("weight")
    spatial_dims = first_weight.ndim - 2
    image_format = _get_data_format(metadata, "inputs")
    input_keys = _find_input_keys(preprocessing)
    channels = image_format.get("num_channels") or _get_declared_channels(items) or first_weight.shape[1]
    if len(input_keys) > 1:
        channels = len(input_keys)

    roi_size = _get_roi_size(inferer, spatial_dims)
    input_shape = [channels, *_choose_probe_size(roi_size, image_format.get("spatial_shape", []))]
    output_channels = count_output_channels(network, input_shape, path)
    steps = list(flatten_transforms(postprocessing))
    has_argmax = any(isinstance(step, AsDiscreted) and any(step.argmax) for step in steps)
    is_sigmoid = output_channels == 1 or (not has_argmax and any(map(_expects_sigmoid_channels, steps)))
    pred_format = _get_data_format(metadata, "outputs")
    class_names, has_background = _resolve_class_names(class_names, pred_format, output_channels, is_sigmoid, path)
    has_background_channel = is_sigmoid and has_background

    is_slice_inferer = isinstance(inferer, SliceInferer)
    layout = {
        "volumes": spatial_dims == 3 or is_slice_inferer,
        "slice_axis": inferer.spatial_dim if is_slice_inferer else 2,
    }
    window_sides = [length or 0 for length in roi_size[:2]]
    size = min(window_sides)
    definitions: dict[str, Any] = {
        IMPORTED_ITEMS_ID: items,
        "size": size,
        "preprocessing": {
            "_target_": "clms_monai.ImportedPreprocessing",
            "transforms": f"@{IMPORTED_ITEMS_ID}::preprocessing",
            "channels": channels,
            "key": input_keys[0] if len(input_keys) == 1 else "image",
            "input_keys": input_keys if len(input_keys) > 1 else [],
            "reader_options": reader_options,
            "size_divisors": [] if is_slice_inferer else _measure_size_divisors(network, input_shape, roi_size),
            **layout,
        },
        "inferer": {
            "_target_": "clms_monai.ImportedInferer",
            "inferer": f"@{IMPORTED_ITEMS_ID}::inferer",
            "sw_batch_size": "@batch_size",
            **layout,
        },
        "postprocessing": {
            "_target_": "clms_monai.ImportedPostprocessing",
            "transforms": f"@{IMPORTED_ITEMS_ID}::postprocessing",
            "preprocessing": "@preprocessing",
            "sigmoid": is_sigmoid,
            "key": next((str(step.keys[0]) for step in steps if hasattr(step, "keys")), "pred"),
            "has_background_channel": has_background_channel,
        },
    }
    adapter = build_component(definitions, "postprocessing", path)
    with prefix_errors(path):
        encoding = measure_label_encoding(adapter, class_names)
    record = {
        "task": IMPORTED,
        "classes": class_names,
        "flips": [],
        "spatial_dims": spatial_dims,
        "in_channels": channels,
        "patch_size": roi_size,
        "intensity_range": "unknown",
        "has_background_channel": has_background_channel,
        **asdict(encoding),
    }
    return BundleDescription(definitions, record, input_shape, output_channels)


def build_component(config: dict[str, Any], item_id: str, path: Path) -> Any:
    """Build one item of a third-party config, and report the root cause of a failure as an `InputError`."""
    try:
        return build_item(config, item_id)
    except Exception as error:  # a config may raise any error
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"{path}: its {item_id.split('::')[-1]} cannot be built: {cause}") from error


@torch.no_grad()
def count_output_channels(network: nn.Module, input_shape: Sequence[int], path: Path | None = None) -> int:
    """Run `network` on zeros of `input_shape` (channels, *spatial), and return the number of output channels."""
    try:
        logits = network.eval()(torch.zeros(1, *input_shape))
    except (RuntimeError, ValueError, TypeError, ImportError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{path}: its network fails on an input of shape {list(input_shape)}: {error}") from error
    if not isinstance(logits, torch.Tensor) or list(logits.shape[2:]) != list(input_shape[1:]):
        raise InputError(f"{path}: its network does not return one map of its input's size, so it does not segment.")
    return logits.shape[1]


def _get_data_format(metadata: dict[str, Any], section: str) -> dict[str, Any]:
    """Return the first entry of the `inputs` or `outputs` section of the metadata."""
    return next(iter(metadata.get("network_data_format", {}).get(section, {}).values()), {})


def _get_declared_channels(items: dict[str, Any]) -> int | None:
    """Return the network's `in_channels` argument. Its first registered convolution need not be the first to run."""
    if not (isinstance(items["network_def"], dict) and "in_channels" in items["network_def"]):
        return None
    return build_item({IMPORTED_ITEMS_ID: items}, f"{IMPORTED_ITEMS_ID}::network_def::in_channels")


def _find_input_keys(preprocessing: Any) -> list[str]:
    loaders = [step for step in flatten_transforms(preprocessing) if isinstance(step, LoadImaged)]
    keys = [str(key) for loader in loaders for key in loader.keys]
    return [key for key in keys if key not in _LABEL_KEYS] or keys[:1] or ["image"]


def _get_roi_size(inferer: Any, spatial_dims: int) -> list[int | None]:
    """Return the inferer's window size, with None for axes along which the network gets the whole scan."""
    roi_size = getattr(inferer, "roi_size", None)
    lengths = roi_size if isinstance(roi_size, Sequence) else [roi_size] * spatial_dims
    return [length if length and length > 0 else None for length in lengths]


def _choose_probe_size(roi_size: list[int | None], declared_shape: list[Any]) -> list[int]:
    size = []
    for axis, length in enumerate(roi_size):
        is_declared = axis < len(declared_shape) and isinstance(declared_shape[axis], int)
        size.append(length or (declared_shape[axis] if is_declared else _PROBE_SIZE))
    return size


def _measure_size_divisors(network: nn.Module, input_shape: list[int], roi_size: list[int | None]) -> list[int]:
    """Return, for each spatial axis that has no window, the smallest step by which the input can grow."""
    divisors = []
    for axis, length in enumerate(input_shape[1:], start=1):
        candidates = [step for step in range(1, length + 1) if length % step == 0]
        if roi_size[axis - 1]:
            candidates = []
        divisors.append(next((step for step in candidates if _accepts_growth(network, input_shape, axis, step)), 1))
    return divisors


def _accepts_growth(network: nn.Module, input_shape: list[int], axis: int, step: int) -> bool:
    grown_shape = list(input_shape)
    grown_shape[axis] += step
    try:
        count_output_channels(network, grown_shape)
    except InputError:
        return False
    return True


def _expects_sigmoid_channels(step: Any) -> bool:
    if isinstance(step, Activationsd):
        return any(step.sigmoid)
    return isinstance(step, AsDiscreted) and step.threshold[0] == 0


def _resolve_class_names(
    class_names: list[str] | None, pred_format: dict[str, Any], output_channels: int, is_sigmoid: bool, path: Path
) -> tuple[list[str], bool]:
    """Return the foreground classes' names, and whether output channel 0 is the background."""
    tables = [_sort_names(pred_format.get(key, {})) for key in ("channel_def", "label_def")]
    has_background = not is_sigmoid
    if is_sigmoid and output_channels > 1:
        has_background = any(len(names) == output_channels and _is_background(names[0]) for names in tables)
    class_count = output_channels - 1 if has_background else output_channels
    if class_names and len(class_names) != class_count:
        raise InputError(f"{path}: its network segments {class_count} classes, and classes is {class_names}.")
    if class_names:
        return class_names, has_background
    for names in tables:
        if has_background and len(names) == output_channels:
            foreground_names = names[1:]
        else:
            foreground_names = [name for name in names if not _is_background(name)]
        distinct_names = {name.casefold() for name in foreground_names if name}
        if len(foreground_names) == len(distinct_names) == class_count:
            return foreground_names, has_background
    raise InputError(
        f"{path}: the metadata's channel_def and label_def do not give {class_count} distinct class names. "
        "Give them as classes."
    )


def _sort_names(table: dict[Any, Any]) -> list[str]:
    """Return the names in the numerical order of their keys."""
    return [str(table[key]).strip() for key in sorted(table, key=lambda key: (len(str(key)), str(key)))]


def _is_background(name: str) -> bool:
    return name.casefold() in _BACKGROUND_NAMES
