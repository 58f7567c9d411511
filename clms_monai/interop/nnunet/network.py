"""nnU-Net's own networks, with slices as the last axis, and conversion of their weights in both directions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from clms_monai.interop.nnunet.axes import to_slices_last
from clms_monai.interop.nnunet.library import import_nnunet
from clms_monai.interop.nnunet.plans import LAYER_ARGUMENTS, Architecture
from clms_monai.interop.state_dict import load_weights
from clms_monai.runtime.seeding import seeded_rng

_NETWORK_MODULE = "dynamic_network_architectures.architectures.unet"
_PER_AXIS_ARGUMENTS = ("kernel_sizes", "strides")


def create_nnunet_network(*, architecture: Mapping[str, Any], in_channels: int, out_channels: int) -> nn.Module:
    """Create a network that maps (B, in_channels, rows, columns[, slices]) to logits, without deep supervision.

    Each tensor has one key in its state dict. The weights are placeholders for those of a checkpoint.

    Args:
        architecture: the entry of that name in the plans, in nnU-Net's axis order.
    """
    parsed = Architecture.model_validate(architecture)
    for name in _PER_AXIS_ARGUMENTS:
        stages = getattr(parsed.arch_kwargs, name)
        if isinstance(stages, list):
            reordered = [to_slices_last(stage) if isinstance(stage, list) else stage for stage in stages]
            setattr(parsed.arch_kwargs, name, reordered)
    return _remove_aliases(_create_stock_network(parsed, in_channels, out_channels))


def from_nnunet_weights(
    weights: dict[str, Tensor], path: Path, *, architecture: Mapping[str, Any], in_channels: int, out_channels: int
) -> dict[str, Tensor]:
    """Convert the `network_weights` of the checkpoint at `path` to a state dict for `create_nnunet_network`."""
    network = _create_stock_network(Architecture.model_validate(architecture), in_channels, out_channels)
    load_weights(network, weights, path)
    return _move_kernel_axis(_remove_aliases(network).state_dict(), source=2, destination=4)


def to_nnunet_weights(
    state_dict: Mapping[str, Tensor], *, architecture: Mapping[str, Any], in_channels: int, out_channels: int
) -> dict[str, Tensor]:
    """Convert a state dict of `create_nnunet_network` to `network_weights`, with every key that nnU-Net expects."""
    network = _create_stock_network(Architecture.model_validate(architecture), in_channels, out_channels)
    weights = network.state_dict()  # shares its memory with the network
    _remove_aliases(network).load_state_dict(_move_kernel_axis(state_dict, source=4, destination=2))
    return weights


def _create_stock_network(architecture: Architecture, in_channels: int, out_channels: int) -> nn.Module:
    arguments = architecture.arch_kwargs.model_dump(exclude_unset=True)
    layer_arguments = [name for name in LAYER_ARGUMENTS if arguments.get(name)]
    arguments |= {name: f"torch.nn.{arguments[name]}" for name in layer_arguments}
    create_network = import_nnunet("utilities.get_network_from_plans").get_network_from_plans
    class_name = f"{_NETWORK_MODULE}.{architecture.network_class_name}"
    with seeded_rng(0):
        return create_network(
            class_name, arguments, layer_arguments, in_channels, out_channels, allow_init=False, deep_supervision=False
        )


def _remove_aliases(network: nn.Module) -> nn.Module:
    """Delete the second references to layers, which no `forward` uses. They would triple the size of a state dict."""
    delattr(network.get_submodule("decoder"), "encoder")
    for block in list(network.modules()):
        if hasattr(block, "all_modules"):
            for name in [name for name, _ in block.named_children() if name != "all_modules"]:
                delattr(block, name)
    return network


def _move_kernel_axis(state_dict: Mapping[str, Tensor], *, source: int, destination: int) -> dict[str, Tensor]:
    return {
        name: tensor.movedim(source, destination).contiguous() if tensor.ndim == 5 else tensor
        for name, tensor in state_dict.items()
    }
