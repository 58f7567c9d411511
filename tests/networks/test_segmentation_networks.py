"""Behaviour that all segmentation networks share."""

from functools import partial

import pytest
import torch

from clms_monai import BatesonUNet, DeepLabV2, PyramidNet, ResUNet
from clms_monai.networks.introspection import capture_activations

FACTORIES = [
    partial(DeepLabV2, backbone="resnet18"),
    partial(PyramidNet, stages=2),
    partial(ResUNet, widths=(4, 8, 8)),
    partial(BatesonUNet, widths=(4, 8, 8)),
]


@pytest.fixture(scope="module", params=FACTORIES, ids=lambda factory: factory.func.__name__)
def network(request):
    torch.manual_seed(0)
    return request.param(in_channels=3, out_channels=4).eval().requires_grad_(False)


def test_logits_have_the_size_of_the_input(network):
    assert network(torch.rand(2, 3, 19, 26)).shape == (2, 4, 19, 26)


def test_single_channel_is_treated_as_repeated(network):
    image = torch.rand(1, 1, 16, 16)
    torch.testing.assert_close(network(image), network(image.repeat(1, 3, 1, 1)), atol=1e-3, rtol=1e-3)


def test_hooks_fire_on_every_layer(network):
    layers = [layer for layer in network.modules() if not list(layer.children())]
    with capture_activations(outputs=layers) as activations:
        network(torch.rand(1, 1, 16, 16))
    assert set(activations.outputs) == set(layers)
