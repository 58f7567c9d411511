"""Distinguishing a network that rejects an input shape from any other failure of a method."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from clms_monai.errors import InputError, NotApplicableError
from clms_monai.io.validation import format_shape
from clms_monai.networks.norms import evaluation_mode
from clms_monai.runtime.devices import is_device_fault


@contextmanager
def translate_unsupported_shapes(network: nn.Module, method_name: str) -> Iterator[None]:
    """Raise `NotApplicableError` if the block fails because `network` does not accept the shape of an input.

    Methods crop, rotate and rescale images, and a network may accept only some shapes. The cause counts as
    established only if `network` also fails on zeros of the last input shape. Any other error propagates unchanged.

    Args:
        network: takes (batch, channels, *spatial). Deep copies that are made inside the block are observed too.
        method_name: for the error message.
    """
    last_input: tuple[torch.Size, torch.device] | None = None

    def record_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal last_input
        last_input = (inputs[0].shape, inputs[0].device)

    try:
        with network.register_forward_pre_hook(record_input):
            yield
    except (RuntimeError, ValueError) as error:
        if isinstance(error, InputError) or is_device_fault(error) or last_input is None:
            raise
        shape, device = last_input
        if not _rejects_input(network, torch.zeros(shape, device=device)):
            raise
        raise NotApplicableError(
            f"The method {method_name} cannot run on this network, which rejects inputs of shape "
            f"{format_shape(tuple(shape[1:]))}: {error}"
        ) from error


def _rejects_input(network: nn.Module, images: Tensor) -> bool:
    try:
        with torch.no_grad(), evaluation_mode(network):
            network(images)
    except (RuntimeError, ValueError) as error:
        return not is_device_fault(error)
    return False
