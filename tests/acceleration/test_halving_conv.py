import pytest
import torch
from torch import nn


@pytest.mark.parametrize(
    ("conv_class", "channels", "height", "is_replaced"),
    [(nn.Conv2d, (5, 128), 6, True), (nn.Conv2d, (5, 128), 7, False), (nn.ConvTranspose2d, (128, 3), 7, True)],
)
def test_halving_conv_keeps_values_and_gradients(compare_with_plain, conv_class, channels, height, is_replaced):
    network = nn.Sequential(conv_class(*channels, 4, 2, 1), nn.ELU(inplace=True))
    network.to(memory_format=torch.channels_last)
    operations = compare_with_plain(network, torch.randn(2, channels[0], height, 10))
    assert ("HalvingConv" in operations) == is_replaced
