from math import exp

import pytest
import torch

from clms_monai import GatedCRFLoss


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)])
def test_loss_is_the_kernel_weighted_disagreement_of_neighbours(create_logits, shape):
    # The two pixels have the same class with probability 2 * 0.8 * 0.2.
    logits = create_logits([0.8, 0.2]).view(1, -1, *shape)
    image = torch.tensor([0.3, 0.4]).view(1, 1, *shape)
    assert GatedCRFLoss()(logits, image) == pytest.approx(exp(-1 / 72 - 0.5) * (1 - 0.32), rel=1e-4)


def test_diagonal_neighbours_are_included():
    expected = (8 * exp(-1 / 72) + 4 * exp(-2 / 72)) * 0.5 / 4
    assert GatedCRFLoss()(torch.zeros(1, 1, 2, 2), torch.zeros(1, 1, 2, 2)) == pytest.approx(expected, rel=1e-4)


def test_3d_loss_is_the_mean_over_slices():
    logits, image = torch.rand(2, 2, 3, 4, 5, 3, generator=torch.Generator().manual_seed(0))
    losses = [GatedCRFLoss()(logits[..., index], image[..., index]) for index in range(3)]
    torch.testing.assert_close(GatedCRFLoss()(logits, image), sum(losses) / 3)
