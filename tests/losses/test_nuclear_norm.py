import pytest
import torch

from clms_monai.losses.nuclear_norm import NuclearNormLoss


def test_loss_is_the_negative_mean_singular_value_of_each_slice(create_logits):
    logits = create_logits([0.8, 0.2], [0.2, 0.8])  # the singular values of both classes are 1 and 0.6
    for batch in [logits, torch.stack([logits] * 3, dim=-1)]:
        assert NuclearNormLoss()(batch) == pytest.approx(-0.8, rel=1e-4)
