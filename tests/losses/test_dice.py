import pytest
import torch

from clms_monai.losses.dice import compute_dice


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float32])
def test_dice_is_twice_the_overlap_over_the_total(dtype):
    first = torch.tensor([[1, 1, 1, 0], [1, 0, 0, 0]]).to(dtype)
    second = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0]]).to(dtype)
    assert compute_dice(first, second, dims=1).tolist() == [0.5, 0]


def test_smooth_is_added_to_numerator_and_denominator():
    assert compute_dice(torch.ones(3), torch.zeros(3), dims=0, smooth=1.0) == 0.25


def test_empty_masks_score_empty_value():
    assert compute_dice(torch.zeros(3), torch.zeros(3), dims=0, empty_value=0.25) == 0.25


def test_empty_masks_have_zero_gradient():
    first = torch.zeros(3, requires_grad=True)
    compute_dice(first, torch.zeros(3), dims=0).backward()
    assert first.grad.tolist() == [0, 0, 0]


def test_half_precision_sums_do_not_overflow():
    mask = torch.ones(100_000, dtype=torch.float16)
    assert compute_dice(mask, mask, dims=0) == 1
