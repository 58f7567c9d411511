"""Reading third-party checkpoints without running their pickles."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy._core import multiarray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from clms_monai.error_messages import format_cause
from clms_monai.errors import InputError
from clms_monai.io.tensors import load_tensors

StateDict = dict[str, Tensor]

CLMS_RELEASE_RATES = [6, 12]  # the release stores four atrous branches, and sums only these two
_CLMS_RELEASE_HEAD = "layer5.conv2d_list."
_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict", "network", "net", "network_weights")
_COMPILED_MODULE = "_orig_mod"
_SOURCE_ADVICE = (
    "Give the MONAI bundle directory that it was exported from, or the network's state dict together with its config."
)
# Training checkpoints often hold NumPy values. NumPy 1 pickled these functions under `numpy.core`.
_NUMPY_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
    multiarray._reconstruct,
    multiarray.scalar,
    (multiarray._reconstruct, "numpy.core.multiarray._reconstruct"),
    (multiarray.scalar, "numpy.core.multiarray.scalar"),
]


def load_checkpoint(path: Path, advice: str) -> Any:
    """Return the content of a safetensors or `torch.save` file: containers of tensors, arrays and scalars."""
    _validate_file_type(path)
    if path.suffix == ".safetensors" and path.is_file():
        try:
            return load_file(path)
        except SafetensorError as error:
            raise InputError(f"{path}: is incomplete or damaged ({error}).") from error
    # On exit, `safe_globals` removes its entries, including any that the caller had registered.
    registered_globals = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([entry for entry in _NUMPY_GLOBALS if entry not in registered_globals]):
        return load_tensors(path, advice)


def _validate_file_type(path: Path) -> None:
    if path.suffix.lower() == ".onnx":
        raise InputError(
            f"{path}: is an ONNX graph, which has no preprocessing and cannot be trained. {_SOURCE_ADVICE}"
        )
    if not zipfile.is_zipfile(path):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise InputError(f"{path}: is incomplete or damaged ({error}).") from error
    if "constants.pkl" in names:
        raise InputError(f"{path}: is a TorchScript program, which has no preprocessing. {_SOURCE_ADVICE}")
    if "data.pkl" not in names:
        raise InputError(f"{path}: is a ZIP archive. Unpack it, and give the model's directory.")


def read_state_dict(path: Path) -> StateDict:
    """Return the state dict in a weights file or a training checkpoint."""
    advice = "Save the network's state_dict() alone."
    content = load_checkpoint(path, advice)
    if isinstance(content, Mapping):
        content = next((content[key] for key in _STATE_DICT_KEYS if isinstance(content.get(key), Mapping)), content)
    if not (isinstance(content, Mapping) and content and all(isinstance(value, Tensor) for value in content.values())):
        raise InputError(f"{path}: holds no state dict, at the top or under {', '.join(_STATE_DICT_KEYS)}. {advice}")
    # `torch.compile` can wrap the whole network or any submodule.
    return {
        ".".join(part for part in key.split(".") if part != _COMPILED_MODULE): value for key, value in content.items()
    }


def load_weights(network: nn.Module, state_dict: StateDict, path: Path) -> None:
    """Load `state_dict` strictly, without the key prefix of any wrapper, such as DataParallel or a LightningModule."""
    prefixes = _find_prefixes(list(network.state_dict()), state_dict)
    if len(prefixes) > 1:
        raise InputError(
            f"{path}: holds several sets of weights for the network, with the key prefixes {prefixes}. "
            "Save the state_dict() of one alone."
        )
    prefix = prefixes[0] if prefixes else ""
    weights = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{path}: does not fit the network. {format_cause(error)}") from error


def _find_prefixes(expected_keys: list[str], state_dict: StateDict) -> list[str]:
    # PyTorch itself accepts checkpoints from before it counted batches.
    required_keys = [key for key in expected_keys if not key.endswith("num_batches_tracked")]
    if not required_keys:
        return []
    candidates = [key.removesuffix(required_keys[0]) for key in state_dict if key.endswith(required_keys[0])]
    return [prefix for prefix in candidates if all(prefix + key in state_dict for key in required_keys)]


def is_clms_release(state_dict: StateDict) -> bool:
    """Return whether `state_dict` is a DeepLab checkpoint of the CLMS authors' release."""
    return any(key.removeprefix("module.") == f"{_CLMS_RELEASE_HEAD}0.weight" for key in state_dict)


def convert_clms_release(state_dict: StateDict) -> StateDict:
    """Rename the keys of the authors' DeepLab to those of `DeepLabV2`, and drop its two unused branches."""
    converted = {}
    for stored_key, value in state_dict.items():
        key = stored_key.removeprefix("module.")
        if not key.startswith(_CLMS_RELEASE_HEAD):
            converted[f"backbone.{key}"] = value
        elif not key.startswith((f"{_CLMS_RELEASE_HEAD}2.", f"{_CLMS_RELEASE_HEAD}3.")):
            converted[key.replace(_CLMS_RELEASE_HEAD, "head.")] = value
    return converted
