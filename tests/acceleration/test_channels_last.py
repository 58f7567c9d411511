import pytest
import torch
from torch import nn

from clms_monai.acceleration.channels_last import ChannelsLastInference


def create_network(affine=True, **convolution_options):
    torch.manual_seed(0)
    norm = nn.InstanceNorm3d(4, affine=affine)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return nn.Sequential(nn.Conv3d(1, 4, 3, **convolution_options), norm)


@pytest.mark.parametrize(
    "options",
    [{}, {"affine": False}, {"stride": (1, 2, 2), "padding": 1}, {"padding": "same"}, {"dilation": 2, "bias": False}],
)
def test_output_equals_pytorch(options):
    network = create_network(**options)
    patches = torch.randn(2, 1, 6, 8, 10)
    with torch.no_grad(), ChannelsLastInference():
        actual = network(patches)
    torch.testing.assert_close(actual, network(patches), atol=1e-4, rtol=1e-4)


def test_activations_stay_channels_last():
    with torch.no_grad(), ChannelsLastInference():
        features = create_network()(torch.randn(1, 1, 6, 8, 10))
    assert features.is_contiguous(memory_format=torch.channels_last_3d)


def test_instance_norm_is_accurate_for_a_large_mean():
    features = (torch.randn(1, 64, 64, 16, 4) + 20).movedim(-1, 1)
    with torch.no_grad(), ChannelsLastInference():
        actual = nn.InstanceNorm3d(4)(features)
    torch.testing.assert_close(actual, nn.InstanceNorm3d(4)(features.double()).float(), atol=1e-4, rtol=0)


def test_gradients_flow_inside_the_context():
    network = create_network()
    with ChannelsLastInference():
        network(torch.randn(1, 1, 6, 8, 10)).square().sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
