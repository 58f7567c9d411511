from math import log

import pytest
import torch

from clms_monai.losses.adversarial import DomainLoss


@pytest.mark.parametrize(("domain", "expected"), [(0, log(4)), (1, log(4 / 3))])
def test_loss_is_the_binary_cross_entropy(domain, expected):
    assert DomainLoss()(torch.tensor([log(3)]), domain) == pytest.approx(expected, rel=1e-4)
