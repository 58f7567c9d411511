"""Extracting from a bundle's config the items that segment a scan, in a form that depends on no other file."""

import copy
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
from monai.bundle import ConfigExpression, ConfigParser
from monai.bundle.reference_resolver import ReferenceResolver
from torch import Tensor

from clms_monai.bundle.config_items import IMPORTED_ITEMS_ID
from clms_monai.bundle.metadata import NEWEST_WEIGHTS
from clms_monai.errors import InputError
from clms_monai.interop.monai_bundle.items import find_components, get_target_name
from clms_monai.interop.state_dict import load_checkpoint

COMPONENT_IDS = ("network_def", "preprocessing", "inferer", "postprocessing")
_SAVER_NAMES = ("SaveImaged", "SaveImageD", "SaveImageDict")
# Transforms that MONAI has removed, and the `channel_dim` with which `EnsureChannelFirstd` replaces each.
_REMOVED_CHANNEL_TRANSFORMS = {"AddChanneld": "no_channel", "AsChannelFirstd": -1}
# `$torch.load(path, keyword=...)`, as a whole item.
_TORCH_LOAD = re.compile(r"\$\s*torch\.load\((?P<path>.+?)(,\s*\w+\s*=[^\[\]]*)?\)\s*", re.DOTALL)
_MAX_EMBEDDED_BYTES = 1_000_000


def read_config(path: Path, bundle_directory: Path) -> dict[str, Any]:
    """Read a JSON or YAML config, with macros and relative ids resolved. A bare network becomes `network_def`."""

    def resolve_macro_path(text: str) -> str:
        if not text.startswith("%"):
            return text
        macro_path, _ = ConfigParser.split_path_id(text[1:])
        return f"%{bundle_directory / macro_path}{text[1:].removeprefix(macro_path)}" if macro_path else text

    try:
        config = _map_strings(ConfigParser.load_config_file(path), resolve_macro_path)
        parser = ConfigParser({"network_def": config} if "_target_" in config else config)
        parser.resolve_macro_and_relative_ids()
    except Exception as error:  # each format's reader has its own error types
        raise InputError(f"{path}: cannot be read as a config: {error}") from error
    return parser.get()


def find_weights_file(config: dict[str, Any], config_path: Path, bundle_directory: Path) -> Path:
    """Return the file in the bundle that the config's `CheckpointLoader` loads, or else `models/model.pt`."""
    for loader in find_components(config, ("CheckpointLoader",)):
        path = _evaluate_path(loader.get("load_path", NEWEST_WEIGHTS), config, config_path, bundle_directory)
        if path.is_file() or path.parent == bundle_directory.absolute() / "models":
            return path
    return bundle_directory / NEWEST_WEIGHTS


def extract_inference_items(config: dict[str, Any], config_path: Path, bundle_directory: Path) -> dict[str, Any]:
    """Return the `COMPONENT_IDS` items and their dependencies, with references valid under `IMPORTED_ITEMS_ID`."""
    config = {**config, "device": "cpu"}
    items = {"imports": [line for line in config.get("imports", []) if ConfigExpression.is_import_statement(line)]}
    pending_ids = [item_id for item_id in COMPONENT_IDS if item_id in config]

    def embed_file(text: str) -> Any:
        match = _TORCH_LOAD.fullmatch(text)
        if match is None:
            return text
        return _embed_file(_evaluate_path(f"${match['path']}", config, config_path, bundle_directory))

    def rewrite_references(text: str) -> str:
        if _is_absolute(text):
            raise InputError(f"{config_path}: its inference depends on {text}, and a model directory must stand alone.")
        if not text.startswith(("$", "@")):
            return text
        text = ReferenceResolver.normalize_id(text) if "@" in text else text
        pending_ids.extend(reference.split("::")[0] for reference in ReferenceResolver.match_refs_pattern(text))
        return ReferenceResolver.id_matcher.sub(lambda match: f"@{IMPORTED_ITEMS_ID}::{match[0][1:]}", text)

    while pending_ids:
        item_id = pending_ids.pop(0)
        if item_id not in config or item_id == "bundle_root":
            raise InputError(
                f"{config_path}: its inference depends on {item_id!r}, which a model directory cannot hold."
            )
        if item_id not in items:
            item = _map_strings(_upgrade_components(config[item_id]), embed_file)
            items[item_id] = _map_strings(item, rewrite_references)
    return items


def _map_strings(item: Any, function: Callable[[str], Any]) -> Any:
    if isinstance(item, dict):
        return {key: _map_strings(value, function) for key, value in item.items()}
    if isinstance(item, list):
        return [_map_strings(value, function) for value in item]
    return function(item) if isinstance(item, str) else item


def _upgrade_components(item: Any) -> Any:
    """Make the components in `item` independent of output paths, GPUs and older MONAI versions."""
    if isinstance(item, list):
        return [_upgrade_components(value) for value in item]
    if not isinstance(item, dict):
        return item
    name = get_target_name(item)
    if name in _SAVER_NAMES:
        # The step keeps its index, because other items may refer to later steps by theirs.
        return {"_target_": item["_target_"], "_disabled_": True}
    component = {key: _upgrade_components(value) for key, value in item.items()}
    if name in _REMOVED_CHANNEL_TRANSFORMS:
        component = {"channel_dim": _REMOVED_CHANNEL_TRANSFORMS[name], **component, "_target_": "EnsureChannelFirstd"}
    if name == "SwinUNETR":
        component.pop("img_size", None)  # MONAI 1.5 removed it; it never affected the weights
    if "cuda" in str(component.get("device")):
        component["device"] = "cpu"
    component.pop("sw_device", None)  # windows then stay on the device of the input
    return component


def _is_absolute(text: str) -> bool:
    return PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute()


def _evaluate_path(item: str, config: dict[str, Any], config_path: Path, bundle_directory: Path) -> Path:
    """Evaluate a config item that names a file. A path on the author's machine is mapped into the bundle."""
    root = bundle_directory.absolute()
    parser = ConfigParser({**copy.deepcopy(config), "bundle_root": ".", "evaluated_path": item})
    try:
        text = str(parser.get_parsed_content("evaluated_path"))
    except Exception as error:  # an expression may raise any error
        raise InputError(f"{config_path}: the path {item} cannot be evaluated: {error}") from error
    path = PureWindowsPath(text)  # accepts both separators
    if _is_absolute(text) or ".." in path.parts:
        return root.joinpath(*path.parts[-2:]) if path.parent.name == "models" else root / path.name
    return root.joinpath(*path.parts)


def _embed_file(path: Path) -> Any:
    """Return a config item with the content of a small checkpoint, such as the architecture of a DiNTS network."""
    if path.is_file() and path.stat().st_size > _MAX_EMBEDDED_BYTES:
        raise InputError(
            f"{path}: the config loads this file, and only up to {_MAX_EMBEDDED_BYTES} bytes are imported."
        )
    return _to_config_item(load_checkpoint(path, "The bundle's config loads it."))


def _to_config_item(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_config_item(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_to_config_item(child) for child in value]
    if isinstance(value, Tensor):
        return {"_target_": "torch.tensor", "data": value.tolist(), "dtype": f"${value.dtype}"}
    if isinstance(value, np.ndarray):
        return {"_target_": "numpy.array", "object": value.tolist(), "dtype": str(value.dtype)}
    return value.item() if isinstance(value, np.generic) else value
