import pytest
import torch

from clms_monai.networks.normaliser import Normaliser


@pytest.mark.parametrize("shape", [(6, 7), (6, 7, 3)])
def test_initial_normaliser_is_the_identity(shape):
    images = torch.rand(2, 1, *shape)
    assert torch.equal(Normaliser()(images), images)
