import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from monai.networks.nets import DynUNet, SegResNet, UNet
from torch import nn

from clms_monai.networks.introspection import (
    capture_activations,
    find_encoder_stages,
    find_output_layer,
    get_layer_inputs,
)

STRIDES = [(1, 1, 1), (2, 2, 1), (2, 2, 2)]
UPSAMPLING = STRIDES[1:]
# For each network: its factory, the name of its output layer and the spatial shapes of its encoder stages.
NETWORKS = {
    "DynUNet": (
        lambda: DynUNet(3, 1, 2, [3] * 3, STRIDES, UPSAMPLING, filters=[2, 2, 2], deep_supervision=True),
        "output_block.conv.conv",
        [(16, 16, 8), (8, 8, 8), (4, 4, 4)],
    ),
    "SegResNet": (
        lambda: SegResNet(3, 8, 1, 2, blocks_down=(1, 1, 1), blocks_up=(1, 1)),
        "conv_final.2.conv",
        [(16, 16, 8), (8, 8, 4), (4, 4, 2)],
    ),
    "UNet": (lambda: UNet(3, 1, 2, (2, 2, 2), UPSAMPLING), "model.2.conv", [(8, 8, 8), (4, 4, 4)]),
    "PlainConvUNet": (
        lambda: PlainConvUNet(1, 3, 2, nn.Conv3d, 3, STRIDES, 1, 2, 1, deep_supervision=True),
        "decoder.seg_layers.1",
        [(16, 16, 8), (8, 8, 8), (4, 4, 4)],
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_output_layer_of_a_3d_network_is_found(name):
    create_network, expected, _ = NETWORKS[name]
    network = create_network()
    assert find_output_layer(network) is network.get_submodule(expected)


@pytest.mark.parametrize("name", NETWORKS)
def test_encoder_stages_of_an_anisotropic_3d_network_are_found(name):
    create_network, _, expected = NETWORKS[name]
    network = create_network()
    example = torch.rand(1, 1, 16, 16, 8)
    stages = find_encoder_stages(network, example)
    with capture_activations(outputs=stages) as activations:
        network(example)
    assert [activations.outputs[stage].shape[2:] for stage in stages] == expected


def test_reused_layer_is_not_an_encoder_stage():
    relu = nn.ReLU()
    network = nn.Sequential(nn.Conv2d(1, 1, 1), relu, nn.Conv2d(1, 1, 1, stride=2), relu, nn.Upsample(8), relu)
    assert find_encoder_stages(network, torch.rand(1, 1, 8, 8)) == [network[0], network[2]]


def test_input_and_output_of_one_layer_are_captured_separately():
    layer = nn.ReLU()
    with capture_activations(inputs=[layer], outputs=[layer]) as activations:
        layer(torch.tensor(-1.0))
    assert (activations.inputs[layer], activations.outputs[layer]) == (-1, 0)


def test_get_layer_inputs_runs_no_later_layer():
    network = nn.Sequential(nn.ReLU(), nn.Identity(), nn.Linear(99, 1))  # the linear layer would raise
    (actual,) = get_layer_inputs(network, [network[1]], torch.tensor([-1.0, 2.0]))
    assert actual.tolist() == [0, 2]
