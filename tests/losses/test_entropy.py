from math import log

import pytest
import torch

from clms_monai import EntropyLoss


def test_loss_is_the_mean_entropy(create_logits):
    expected = (log(2) + 0.25 * log(4) + 0.75 * log(4 / 3)) / 2
    assert EntropyLoss()(create_logits([0.5, 0.25])) == pytest.approx(expected, rel=1e-4)


def test_weights_scale_each_class(create_logits):
    expected = 0.9 * 0.25 * log(4) + 0.1 * 0.75 * log(4 / 3)
    assert EntropyLoss(weights=[0.1, 0.9])(create_logits([0.25])) == pytest.approx(expected, rel=1e-4)


def test_uniform_3d_prediction_has_maximum_entropy():
    assert EntropyLoss()(torch.zeros(1, 3, 2, 2, 2)) == pytest.approx(log(3), rel=1e-4)
