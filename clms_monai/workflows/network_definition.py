"""Building the `network_def` of a training config, and refusing by name a network that cannot be trained."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from clms_monai.bundle.config_items import build_item
from clms_monai.error_messages import prefix_errors
from clms_monai.errors import InputError
from clms_monai.models.probing import probe_network
from clms_monai.models.spec import Activation
from clms_monai.networks.introspection import find_convolutions
from clms_monai.runtime.devices import is_out_of_memory


def build_network(config: dict[str, Any], spatial_dims: int) -> nn.Module:
    """Build the item `network_def` of `config`. Raises `InputError` unless it is a network of `spatial_dims`."""
    definition = config["network_def"]
    if not isinstance(definition, dict) or "_target_" not in definition:
        raise InputError(f"network_def: must be a JSON object with a _target_, got {definition!r}.")
    name = definition["_target_"]
    try:
        network = build_item(config, "network_def")
    except Exception as error:  # a constructor may raise any type, and MONAI wraps it
        if is_out_of_memory(error):
            raise
        raise InputError(f"network_def: {name} cannot be built as configured: {error.__cause__ or error}") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"network_def: {name} returns a {type(network).__name__}, not a torch.nn.Module.")
    # A probe would not detect this: a 3D convolution takes a 2D batch for a single volume.
    convolution_dims = {layer.get_parameter("weight").ndim - 2 for layer in find_convolutions(network)}
    if len(convolution_dims) == 1 and spatial_dims not in convolution_dims:
        raise InputError(
            f"network_def: {name} is a {convolution_dims.pop()}D network, and spatial_dims is {spatial_dims}."
        )
    return network


def probe_activation(
    network: nn.Module, input_shapes: Sequence[Sequence[int]], in_channels: int, class_names: Sequence[str]
) -> Activation:
    """Return the activation for the output channels of `network`.

    Raises `InputError` unless it segments `class_names` in images with `in_channels` and each of `input_shapes`.
    """
    for shape in dict.fromkeys(map(tuple, input_shapes)):
        with prefix_errors("network_def"):
            _, out_channels = probe_network(network, shape, in_channels)
    if out_channels == len(class_names) == 1:
        return "sigmoid"
    if out_channels != len(class_names) + 1:
        raise InputError(
            f"network_def: {type(network).__name__} returns {out_channels} channels, and classes={list(class_names)} "
            f"need {len(class_names) + 1}."
        )
    return "softmax"
