"""Determining a network's input and output channels with one forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from clms_monai.errors import InputError
from clms_monai.models.activations import get_primary_output
from clms_monai.networks.introspection import find_convolutions
from clms_monai.networks.norms import evaluation_mode
from clms_monai.runtime.devices import is_out_of_memory
from clms_monai.runtime.seeding import seeded_rng


@torch.no_grad()
def probe_network(network: nn.Module, patch_size: Sequence[int], in_channels: int | None = None) -> tuple[int, int]:
    """Return the network's numbers of input and output channels. Raises `InputError` if it cannot segment a patch.

    Args:
        in_channels: by default, that of the network's first convolution.
    """
    name = type(network).__name__
    convolutions = find_convolutions(network)
    if not convolutions:
        raise InputError(f"{name} has no convolution, so it is not supported as a segmentation network.")
    weight = convolutions[0].get_parameter("weight")
    patches = weight.new_zeros(1, in_channels or weight.shape[1], *patch_size)
    try:
        with evaluation_mode(network), seeded_rng(0, weight.device):
            logits = get_primary_output(network(patches), patches.ndim)
    except (RuntimeError, ValueError, TypeError, AttributeError, ImportError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{name} fails on an input of shape {tuple(patches.shape)}: {error}") from error
    if not isinstance(logits, Tensor) or logits.shape[2:] != patches.shape[2:]:
        raise InputError(f"{name} must return logits of the size of its input, {tuple(patch_size)}, to segment it.")
    return patches.shape[1], logits.shape[1]
