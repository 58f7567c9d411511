"""Find the layers of an arbitrary network, and capture their activations."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clms_monai.networks.deeplab import AtrousHead
from clms_monai.networks.norms import evaluation_mode
from clms_monai.networks.resnet import ResNet

Convolution = nn.modules.conv._ConvNd


class _StopForwardError(Exception):
    """Ends a forward pass once every requested activation is captured."""


class Activations(NamedTuple):
    """The captured input and output of each layer."""

    inputs: dict[nn.Module, Tensor]
    outputs: dict[nn.Module, Tensor]


@contextmanager
def capture_activations(
    *, inputs: Sequence[nn.Module] = (), outputs: Sequence[nn.Module] = (), stop: bool = False
) -> Iterator[Activations]:
    """Yield empty `Activations`, which forward passes inside the context fill.

    Args:
        inputs: the layers whose input is captured.
        outputs: the layers whose output is captured.
        stop: leave the context as soon as every activation is captured.
    """
    activations = Activations({}, {})

    def store_activation(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor | None = None) -> None:
        if output is None:
            activations.inputs[layer] = arguments[0]
        else:
            activations.outputs[layer] = output
        if stop and len(activations.inputs) == len(inputs) and len(activations.outputs) == len(outputs):
            raise _StopForwardError

    with ExitStack() as hooks:
        for layer in inputs:
            hooks.enter_context(layer.register_forward_pre_hook(store_activation))
        for layer in outputs:
            hooks.enter_context(layer.register_forward_hook(store_activation))
        try:
            yield activations
        except _StopForwardError as error:
            error.__traceback__ = None  # it is part of a reference cycle that would keep the activations alive


def get_layer_inputs(network: nn.Module, layers: Sequence[nn.Module], images: Tensor) -> list[Tensor]:
    """Return the input of each of `layers` for `images` (B, C, *spatial). Later layers do not run."""
    with capture_activations(inputs=layers, stop=True) as activations:
        network(images)
    return [activations.inputs[layer] for layer in layers]


@torch.no_grad()
def find_encoder_stages(network: nn.Module, example: Tensor) -> list[nn.Module]:
    """Return the stages of a ResNet backbone, or else the last layer at each resolution of the encoder.

    Args:
        example: an input (B, C, *spatial) that `network` accepts.
    """
    for layer in network.modules():
        if isinstance(layer, ResNet):
            return layer.get_stages()

    calls: list[tuple[nn.Module, int]] = []

    def record_voxel_count(layer: nn.Module, arguments: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim >= example.ndim:
            calls.append((layer, output.shape[2:].numel()))

    with evaluation_mode(network), ExitStack() as hooks:
        for layer in network.modules():
            hooks.enter_context(layer.register_forward_hook(record_voxel_count))
        network(example)

    call_counts = Counter(layer for layer, _ in calls)
    stages: dict[int, nn.Module] = {}
    for layer, voxel_count in calls:
        # A reused layer has no single output, and global pooling is not a resolution.
        if call_counts[layer] > 1 or voxel_count == 1:
            continue
        if stages and voxel_count > min(stages):
            break
        stages[voxel_count] = layer
    return list(stages.values())


def find_output_layer(network: nn.Module) -> nn.Module:
    """Return the layer that computes the logits: an atrous head, or the last convolution outside deep supervision."""
    for layer in network.modules():
        if isinstance(layer, AtrousHead):
            return layer
    auxiliary_layers = {layer for name, layer in network.named_modules() if "deep_supervision" in name}
    return [layer for layer in find_convolutions(network) if layer not in auxiliary_layers][-1]


def find_convolutions(network: nn.Module) -> list[nn.Module]:
    """Return every convolution and transposed convolution, in registration order."""
    return [layer for layer in network.modules() if isinstance(layer, Convolution)]
