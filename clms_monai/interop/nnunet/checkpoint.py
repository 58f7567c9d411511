"""Reading a fold's checkpoint, in either of nnU-Net's formats, without running code from it."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from clms_monai.errors import InputError
from clms_monai.interop.state_dict import load_checkpoint

# nnU-Net 2.9 stores the checkpoint's structure as JSON in this tensor, with `$type` on values that JSON lacks.
STATE_TENSOR = "__nnunet_checkpoint_state__"


@dataclass(frozen=True)
class Checkpoint:
    """What prediction needs from a checkpoint. `mirroring_axes` and `weights` have nnU-Net's axis order."""

    weights: dict[str, Tensor]
    trainer_name: str
    configuration: str
    mirroring_axes: tuple[int, ...]


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a `.pth` or `.safetensors` checkpoint."""
    content = load_checkpoint(path, "Ask for the checkpoint again, as nnU-Net saved it.")
    try:
        if path.suffix == ".safetensors":
            state = content[STATE_TENSOR].numpy().tobytes()
            content = json.loads(state, object_hook=partial(_decode_object, tensors=content))
        return Checkpoint(
            weights=dict(content["network_weights"]),
            trainer_name=str(content["trainer_name"]),
            configuration=str(content["init_args"]["configuration"]),
            mirroring_axes=tuple(map(int, content.get("inference_allowed_mirroring_axes") or ())),
        )
    except KeyError as error:
        raise InputError(f"{path}: is not an nnU-Net v2 checkpoint; it has no entry {error}.") from error
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"{path}: is not an nnU-Net v2 checkpoint ({error}).") from error


def _decode_object(item: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    match item.get("$type"):
        case "tensor":
            return tensors[item["name"]]
        case "tuple":
            return tuple(item["items"])
        case "dict" | "OrderedDict":
            return dict(item["items"])
        case "numpy":
            return item["value"]
        case "numpy_list":
            return item["values"]
    return item
