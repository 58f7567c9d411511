import copy
import pickle

import pytest
import torch
from monai.networks.nets import UNet
from torch import nn
from torch.testing import assert_close

from clms_monai import PyramidNet
from clms_monai.acceleration import accelerate


@pytest.fixture
def network():
    return PyramidNet(stages=1).eval()


@pytest.fixture
def images():
    return torch.rand(1, 1, 16, 16)


def describe_layers(network):
    return [(type(layer), sorted(vars(layer))) for layer in network.modules()]


def test_state_dict_keys_are_unchanged(network):
    expected = list(network.state_dict())
    with accelerate(network):
        assert list(network.state_dict()) == expected


def test_layers_are_restored_after_an_error(network):
    expected = describe_layers(network)
    with pytest.raises(RuntimeError), accelerate(network), accelerate(network, frozen=True):
        network(torch.rand(1, 5, 16, 16))
    assert describe_layers(network) == expected


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copy_is_an_ordinary_independent_module(network, images, clone):
    expected_layers = describe_layers(network)
    expected = network(images)
    with accelerate(network):
        duplicate = clone(network)
        nn.init.zeros_(network.fuse.weight)
    assert describe_layers(duplicate) == expected_layers
    assert torch.equal(duplicate(images), expected)


@pytest.mark.parametrize("name", ["backbone.conv1", "backbone.bn1"])
def test_hooks_receive_the_unfolded_activations(network, images, name):
    activations = []
    network.get_submodule(name).register_forward_hook(lambda _, inputs, output: activations.append(inputs[0] + 0))
    network(images)
    with accelerate(network):
        network(images)
    assert torch.equal(activations[1], activations[0])


def test_convolution_called_directly_is_not_folded(network, images):
    nn.init.constant_(network.backbone.bn1.bias, 5)
    expected = network.backbone.conv1(images)
    with accelerate(network):
        assert torch.equal(network.backbone.conv1(images), expected)


@torch.no_grad()
def test_frozen_context_folds_once(network, images):
    with accelerate(network, frozen=True):
        expected = network(images)
        network.fuse_norm.bias += 1
        assert torch.equal(network(images), expected)


@torch.no_grad()
def test_default_context_uses_updated_weights(network, images):
    with accelerate(network):
        network(images)
        network.fuse_norm.bias += 1
        actual = network(images)
    assert_close(actual, network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_scripted", [False, True])
@torch.no_grad()
def test_third_party_3d_network_is_accepted(is_scripted):
    network = UNet(3, 1, 2, (2, 2), (2,), norm="batch").eval()
    images = torch.rand(1, 1, 8, 8, 4)
    expected = network(images)
    if is_scripted:
        network = torch.jit.trace(network, images)
    with accelerate(network, frozen=True):
        assert_close(network(images), expected)
