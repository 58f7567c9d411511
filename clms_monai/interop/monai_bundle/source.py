"""Locating and reading the config and weights of a third-party model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.errors import InputError
from clms_monai.interop.monai_bundle.config import find_weights_file, read_config
from clms_monai.interop.state_dict import (
    CLMS_RELEASE_RATES,
    StateDict,
    convert_clms_release,
    is_clms_release,
    read_state_dict,
)


@dataclass(frozen=True)
class BundleSource:
    """A third-party model's config and weights.

    Attributes:
        root: the directory that holds its `scripts` package, and to which its paths are relative.
        config_path: the file that error messages name for `config`.
    """

    root: Path
    config: dict[str, Any]
    config_path: Path
    state_dict: StateDict
    weights_path: Path


def find_bundle_root(model: Path, config_path: Path | None) -> Path:
    """Return the directory to which the config of `model`, a bundle or a weights file, is relative."""
    if model.is_dir():
        return model
    directory = (config_path or model).absolute().parent
    return directory.parent if directory.name == "configs" else directory


def read_source(model: Path, config_path: Path | None, weights_path: Path | None) -> BundleSource:
    """Read a bundle directory or a weights file. `config_path` and `weights_path` replace a bundle's own files."""
    _validate_exists(model)
    root = find_bundle_root(model, config_path)
    if model.is_dir():
        config_path = config_path or _find_inference_config(model)
        config = _read_network_config(config_path, root)
        weights_path = weights_path or _find_bundle_weights(config, config_path, root)
        return BundleSource(root, config, config_path, read_state_dict(weights_path), weights_path)
    if weights_path is not None:
        raise InputError(f"{model}: is a weights file already, so weights={weights_path} would not be used.")
    state_dict = read_state_dict(model)
    if config_path is not None:
        return BundleSource(root, _read_network_config(config_path, root), config_path, state_dict, model)
    if not is_clms_release(state_dict):
        raise InputError(f"{model}: holds only weights. Give the file that defines its network as config.")
    state_dict = convert_clms_release(state_dict)
    output_channels = len(state_dict["head.0.weight"])
    network = {"_target_": "clms_monai.DeepLabV2", "out_channels": output_channels, "rates": CLMS_RELEASE_RATES}
    return BundleSource(root, {"network_def": network}, model, state_dict, model)


def _validate_exists(model: Path) -> None:
    if model.exists():
        return
    advice = ""
    if str(model).isidentifier():
        advice = (
            " Nothing is downloaded. If it is a bundle of the MONAI model zoo, first run "
            f"`python -m monai.bundle download --name {model} --bundle_dir .`"
        )
    raise InputError(f"{model}: does not exist.{advice}")


def _find_inference_config(bundle: Path) -> Path:
    if ModelFolder.is_model_directory(bundle):
        raise InputError(f"{bundle}: is a model directory already. Every command takes it as it is.")
    for suffix in ("json", "yaml", "yml"):
        path = bundle / "configs" / f"inference.{suffix}"
        if path.is_file():
            return path
    raise InputError(f"{bundle}: is not a MONAI bundle; it has no configs/inference.json. Give its config as config.")


def _read_network_config(path: Path, root: Path) -> dict[str, Any]:
    config = read_config(path, root)
    if "network_def" not in config:
        raise InputError(f"{path}: has no network_def.")
    return config


def _find_bundle_weights(config: dict[str, Any], config_path: Path, root: Path) -> Path:
    path = find_weights_file(config, config_path, root)
    if path.is_file():
        return path
    names = ", ".join(sorted(file.name for file in (root / "models").glob("*"))) or "no file"
    raise InputError(f"{path}: is missing, and models/ holds {names}. Give the network's state dict as weights.")
