import pytest
import torch

from clms_monai import SignAwareTotalVariation


def test_differences_of_unchanged_sign_have_zero_loss():
    image = torch.tensor([[[[0.0, 1, 2, 2]]]])
    assert SignAwareTotalVariation()(image, 3 * image) == 0


@pytest.mark.parametrize("shape", [(1, 1, 4, 1), (1, 1, 1, 4), (1, 1, 1, 1, 4)])
def test_reversed_differences_are_penalised_along_every_axis(shape):
    # The differences 1, 1, 0 become 5, -2, -1: only the second is reversed, by 3.
    image = torch.tensor([0.0, 1, 2, 2]).view(shape)
    canonical = torch.tensor([0.0, 5, 3, 2]).view(shape)
    assert SignAwareTotalVariation()(image, canonical) == 3


def test_each_pair_of_channels_is_compared():
    image, canonical = torch.tensor([[0.0, 1, 2], [0, 2, 1]]).view(2, 1, 3, 1, 1)
    assert SignAwareTotalVariation(channel=0.5)(image, canonical) == 1
