"""Conditions that the acceleration passes share."""

from torch import nn
from torch.nn.modules import module as torch_module


def get_original_class(layer: nn.Module) -> type[nn.Module]:
    """Return the class that `layer` has outside `accelerate`."""
    return vars(type(layer)).get("_unaccelerated_class", type(layer))


def must_be_called(layer: nn.Module) -> bool:
    """Return whether bypassing `layer` would skip a hook, or a `forward` that was set on the instance."""
    return bool(
        "forward" in vars(layer)
        or layer._forward_pre_hooks
        or layer._forward_hooks
        or layer._backward_pre_hooks
        or layer._backward_hooks
        or torch_module._has_any_global_hook()
    )
