import pytest
import torch

from clms_monai.losses.compact_dice import CompactDiceLoss


@pytest.mark.parametrize("shape", [(1, 1, 3, 3), (1, 1, 3, 3, 2)])
def test_dice_loss_is_weighted_by_compactness(shape):
    # A 3×3 mask has an area of 9 and a perimeter of 8; Dice is (2 * 4.5 + 1) / (4.5 + 9 + 1).
    expected = 900 / 64 * (1 - 10 / 14.5)
    assert CompactDiceLoss()(torch.zeros(shape), torch.ones(shape)) == pytest.approx(expected, rel=1e-4)


def test_empty_mask_has_zero_loss():
    assert CompactDiceLoss()(torch.zeros(1, 1, 3, 3), torch.zeros(1, 1, 3, 3)) == 0
