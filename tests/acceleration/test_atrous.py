import torch

from clms_monai.networks.deeplab import AtrousHead


def test_atrous_pass_keeps_values_and_gradients(compare_with_plain):
    assert "ConstantPad" in compare_with_plain(AtrousHead(5, 3, (1, 6, 12)), torch.randn(2, 5, 9, 14))
