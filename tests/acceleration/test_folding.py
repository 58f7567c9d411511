from functools import partial

import pytest
import torch
from torch import nn

from clms_monai import BatesonUNet, PyramidNet, ResUNet
from clms_monai.networks.norms import reestimate_batch_norm


@pytest.mark.parametrize(
    "create_network",
    [
        partial(PyramidNet, stages=2),
        partial(PyramidNet, backbone="resnet50", stages=1),
        partial(ResUNet, widths=(4, 4)),
        partial(BatesonUNet, widths=(4, 4)),
    ],
)
def test_every_batch_norm_of_the_packaged_networks_is_folded(compare_with_plain, create_network):
    network = create_network().double()
    images = torch.randn(2, 1, 16, 16, dtype=torch.float64)
    assert "BatchNorm" not in compare_with_plain(network.eval(), images)


@pytest.mark.parametrize("affine", [False, True])
def test_sequential_3d_pair_with_bias_and_groups_is_folded(compare_with_plain, affine):
    conv = nn.Conv3d(2, 4, 3, padding=1, groups=2, padding_mode="reflect")
    network = nn.Sequential(conv, nn.BatchNorm3d(4, affine=affine))
    reestimate_batch_norm(network, [torch.randn(2, 2, 4, 4, 4) * 3 + 1])
    assert "BatchNorm" not in compare_with_plain(network, torch.randn(2, 2, 5, 4, 3))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(3), nn.BatchNorm2d(3, track_running_stats=False).eval()])
def test_norm_with_batch_statistics_is_not_folded(compare_with_plain, norm):
    network = nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), norm)
    assert "BatchNorm" in compare_with_plain(network, torch.randn(2, 2, 6, 6))
