"""Content hashes of settings, tensors and modules."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def compute_fingerprint(settings: Any, tensors: Iterable[Tensor | None] = ()) -> str:
    """Return 24 hex digits of the SHA-256 of `settings`, as JSON, and of each tensor's shape and row-major bytes."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for tensor in tensors:
        if tensor is not None:
            digest.update(str(tuple(tensor.shape)).encode())
            digest.update(_get_bytes(tensor))
    return digest.hexdigest()[:24]


def hash_weights(module: nn.Module) -> str:
    """Return the fingerprint of the state dict of `module`, and of the `arguments()` of its translators."""
    settings = [layer.arguments() for layer in module.modules() if hasattr(layer, "arguments")]  # type: ignore[operator]
    return compute_fingerprint(settings, module.state_dict().values())


def _get_bytes(tensor: Tensor) -> memoryview:
    """Return the row-major bytes of `tensor`. It is copied once if it is strided or not on the CPU, else not at all."""
    tensor = tensor.as_subclass(Tensor).detach()
    if tensor.device.type != "cpu":
        tensor = tensor.to("cpu", memory_format=torch.contiguous_format)
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data
