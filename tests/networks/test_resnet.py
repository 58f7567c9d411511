import pytest
import torch

from clms_monai import DeepLabV2, PyramidNet


@pytest.mark.parametrize("network_class", [DeepLabV2, PyramidNet])
def test_default_variant_has_the_stride_of_stored_models(network_class):
    with torch.device("meta"):
        block = network_class(backbone="resnet50").backbone.layer2[0]
    assert (block.conv1.stride, block.conv2.stride) == ((2, 2), (1, 1))


def test_default_variant_has_the_dilations_of_stored_models():
    with torch.device("meta"):
        backbone = DeepLabV2(backbone="resnet50").backbone
    assert [stage[0].conv2.dilation[0] for stage in backbone.get_stages()] == [1, 1, 2, 4]
