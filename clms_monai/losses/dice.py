"""The Dice coefficient used in training and model selection."""

from collections.abc import Sequence

import torch
from torch import Tensor


def compute_dice(
    first: Tensor, second: Tensor, *, dims: int | Sequence[int], smooth: float = 0.0, empty_value: float = 1.0
) -> Tensor:
    """Compute (2 * overlap + smooth) / (sum of both + smooth). It is differentiable, also for empty masks.

    Args:
        first: a boolean mask or probabilities.
        second: the same, of the same shape.
        dims: the axes to sum over.
        smooth: added to the numerator and the denominator.
        empty_value: the result where both inputs are zero throughout.

    Returns:
        A float tensor with the shape of the inputs without `dims`.
    """
    dims = (dims,) if isinstance(dims, int) else tuple(dims)
    overlap = _sum_without_overflow(first * second, dims)
    total = _sum_without_overflow(first, dims) + _sum_without_overflow(second, dims)
    is_empty = total == 0
    denominator = (total + smooth).masked_fill(is_empty, 1)
    return ((2 * overlap + smooth) / denominator).masked_fill(is_empty, empty_value)


def _sum_without_overflow(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    if values.dtype in (torch.float16, torch.bfloat16):
        values = values.float()
    return values.sum(dims)
