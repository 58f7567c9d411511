from math import sqrt

import pytest
import torch
from torch import nn

from clms_monai import InputError, StyleAlignmentLoss


@pytest.mark.parametrize(("norm_class", "shape"), [(nn.BatchNorm2d, (1, 1, 1, 2)), (nn.BatchNorm3d, (1, 1, 1, 1, 2))])
def test_moving_averages_start_at_zero(norm_class, shape):
    network = norm_class(1).eval()
    images = torch.tensor([2.0, 6.0]).view(shape)  # mean 4, variance 4
    loss = StyleAlignmentLoss(alpha=0.5)
    assert loss(network, images) == pytest.approx(2 + (sqrt(2) - 1), abs=1e-5)
    assert loss(network, images) == pytest.approx(3 + (sqrt(3) - 1), abs=1e-5)


def test_network_without_batch_norm_is_rejected():
    with pytest.raises(InputError, match="batch-norm"):
        StyleAlignmentLoss()(nn.GroupNorm(1, 1), torch.zeros(1, 1, 2, 2))
