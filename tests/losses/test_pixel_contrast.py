from math import exp, log

import pytest
import torch

from clms_monai.losses.pixel_contrast import PixelContrastLoss


def test_loss_is_info_nce_of_cosine_similarities():
    negatives = torch.tensor([[[0.0, 1], [-1, 0]]])
    loss = PixelContrastLoss(temperature=0.5)(torch.tensor([[2.0, 0]]), torch.tensor([1.0, 0]), negatives)
    assert loss == pytest.approx(log(1 + exp(-2) + exp(-4)), rel=1e-4)
