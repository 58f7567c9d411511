from math import log

import pytest
import torch

from clms_monai import ClassRatioLoss


@pytest.mark.parametrize(
    ("reverse", "prior", "expected"),
    [
        (False, 0.25, 0.5 * log(2) + 0.5 * log(2 / 3)),
        (True, 0.25, 0.25 * log(1 / 2) + 0.75 * log(3 / 2)),
        (False, 0.0, log(0.5) + 0.5 * log(1e10)),
        (True, 0.0, log(2)),
    ],
)
def test_loss_is_the_kl_divergence(create_logits, reverse, prior, expected):
    logits = create_logits([0.2, 0.8])
    for batch in [logits, logits.unsqueeze(2)]:
        assert ClassRatioLoss(reverse=reverse)(batch, torch.tensor([[prior]])) == pytest.approx(expected, rel=1e-4)
