import pytest
import torch
from torch import nn

from clms_monai.errors import InputError
from clms_monai.models.ensemble import Ensemble


def test_ensemble_returns_mean_logits():
    members = [nn.Conv2d(1, 2, 1) for _ in range(3)]
    patches = torch.randn(2, 1, 4, 4)
    expected = torch.stack([member(patches) for member in members]).mean(0)
    torch.testing.assert_close(Ensemble(members)(patches), expected)


def test_empty_ensemble_is_rejected():
    with pytest.raises(InputError, match="at least one network"):
        Ensemble([])
