"""Writing a network back as the files of a results directory that stock nnU-Net runs."""

import json
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from clms_monai.bundle.metadata import IMPORTED
from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.interop.export import ConversionError, serialize_checkpoint
from clms_monai.interop.nnunet.component_filters import FILTER_FUNCTION
from clms_monai.interop.nnunet.library import import_nnunet, require_nnunet
from clms_monai.interop.nnunet.network import to_nnunet_weights
from clms_monai.models.ensemble import Ensemble


def create_results_files(model: ModelFolder, network: nn.Module) -> dict[str, bytes]:
    """Return the content of each file of a results directory, by its relative path.

    Args:
        network: an `Ensemble` with one member for each imported fold, or one network. That is written as every fold,
            so that any choice of folds gives its masks.

    Raises:
        ConversionError: if `model` was not imported from nnU-Net results.
    """
    if "nnunet" not in model.record:
        advice = (
            "Use format=bundle" if model.metadata.preset == IMPORTED else "Leave out format, for TorchScript and ONNX"
        )
        raise ConversionError(f"It was not imported from nnU-Net, so no plans describe its network. {advice}.")
    require_nnunet()
    origin = model.record["nnunet"]
    folds = origin["folds"]
    if isinstance(network, Ensemble):
        checkpoints = [_create_checkpoint(origin, member) for member in network.members]
    else:
        checkpoints = [_create_checkpoint(origin, network)] * len(folds)
    files = {f"{name}.json": json.dumps(origin[name], indent=4).encode() for name in ("plans", "dataset")}
    for fold, checkpoint in zip(folds, checkpoints, strict=True):
        files[f"fold_{fold}/{origin['checkpoint_name']}.pth"] = checkpoint
    for name, content in _create_postprocessing_files(origin["component_filters"]).items():
        files[f"crossval_results_folds_{'_'.join(folds)}/{name}"] = content
    return files


def _create_checkpoint(origin: Mapping[str, Any], network: nn.Module) -> bytes:
    """Return a `.pth` file with the entries that prediction and `-pretrained_weights` read."""
    checkpoint = {
        "network_weights": to_nnunet_weights(network.state_dict(), **origin["network_arguments"]),
        "trainer_name": origin["trainer_name"],
        "init_args": {"configuration": origin["configuration"]},
        "inference_allowed_mirroring_axes": tuple(origin["mirroring_axes"]) or None,
    }
    return serialize_checkpoint(checkpoint)


def _create_postprocessing_files(component_filters: Sequence[Sequence[int]]) -> dict[str, bytes]:
    """Return the steps for `nnUNetv2_apply_postprocessing`, which reads a pickle before nnU-Net 2.9, and then JSON."""
    function = getattr(import_nnunet("postprocessing.remove_connected_components"), FILTER_FUNCTION)
    arguments = [{"labels_or_regions": list(values)} for values in component_filters]
    steps = {"postprocessing_fns": [FILTER_FUNCTION for _ in arguments], "postprocessing_kwargs": arguments}
    return {
        "postprocessing.json": json.dumps(steps, indent=4).encode(),
        "postprocessing.pkl": pickle.dumps(([function for _ in arguments], arguments), protocol=4),
    }
