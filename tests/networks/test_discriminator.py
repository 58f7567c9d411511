import pytest
import torch

from clms_monai.networks.discriminator import Discriminator


@pytest.mark.parametrize(
    ("shape", "expected"), [((64, 100), (2, 3)), ((7, 9), (1, 1)), ((64, 64, 8), (2, 2, 8)), ((9, 40, 1), (1, 1, 1))]
)
def test_any_input_size_gives_a_grid_of_logits(shape, expected):
    discriminator = Discriminator(classes=2, width=2, spatial_dims=len(shape))
    assert discriminator(torch.rand(1, 2, *shape)).shape == (1, 1, *expected)
