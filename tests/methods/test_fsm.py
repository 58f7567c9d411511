import pytest
import torch
from torch import nn

from clms_monai.methods.fsm import compute_statistics_distance, swap_amplitude


def test_statistics_distance_is_computed_per_image():
    features = torch.tensor([[[[0.0, 4]]], [[[-1, 1]]]])  # means 2 and 0, variances 4 and 1
    distances = compute_statistics_distance(features, nn.BatchNorm2d(1))
    assert distances.tolist() == pytest.approx([2 + 3, 0], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (1, 1, 8, 8, 1)])
def test_amplitude_swap_replaces_only_low_frequencies(shape):
    stripes = torch.tensor([0.1, -0.1]).repeat(8, 4).view(shape)
    swapped = swap_amplitude(0.3 + stripes, torch.full(shape, 0.6), band=0.2)
    assert torch.allclose(swapped, 0.6 + stripes, atol=1e-6)
