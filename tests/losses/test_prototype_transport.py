from math import log

import pytest
import torch

from clms_monai.losses.prototype_transport import PrototypeTransportLoss

SCORES = 0.1 * log(3) * torch.eye(2)


def test_loss_is_the_expected_cosine_distance():
    # Each feature equals its own prototype, and is assigned to the other, at distance 1, with probability 0.25.
    assert PrototypeTransportLoss(classes=2)(torch.eye(2), SCORES, torch.eye(2)) == pytest.approx(0.25, rel=1e-4)


def test_class_fractions_are_a_moving_average():
    loss = PrototypeTransportLoss(classes=2, decay=0.5)
    loss(torch.eye(2)[:1], SCORES[:1], torch.eye(2))
    assert loss.class_fractions.tolist() == pytest.approx([0.625, 0.375], rel=1e-4)
