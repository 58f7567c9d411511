from math import log

import pytest

from clms_monai import DistillationLoss


def test_loss_is_the_cross_entropy_of_softened_logits(create_logits):
    # At temperature 2, odds of 9 become 3, and odds of 4 become 2.
    expected = -4 * (0.75 * log(2 / 3) + 0.25 * log(1 / 3))
    assert DistillationLoss()(create_logits([0.8]), create_logits([0.9])) == pytest.approx(expected, rel=1e-4)
