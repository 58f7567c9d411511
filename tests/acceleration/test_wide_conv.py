import pytest
import torch
from torch import nn


@pytest.mark.parametrize(
    ("kernel", "padding", "dilation", "is_replaced"),
    [(1, 0, 1, True), (3, 1, 1, True), (3, 4, 4, True), (1, 1, 1, False)],
)
def test_wide_conv_keeps_values_and_gradients(compare_with_plain, kernel, padding, dilation, is_replaced):
    conv = nn.Conv2d(256, 260, kernel, padding=padding, dilation=dilation)
    network = nn.Sequential(conv, nn.BatchNorm2d(260)).eval()
    x = torch.randn(1, 256, 31, 35).contiguous(memory_format=torch.channels_last)
    assert ("WideConv" in compare_with_plain(network, x)) == is_replaced
