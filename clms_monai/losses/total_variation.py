"""The sign-aware total variation of CLMS."""

from itertools import combinations

from torch import Tensor, nn


def _compute_reversal_penalty(before: Tensor, after: Tensor) -> Tensor:
    is_reversed = before * after.detach() < 0
    return ((after - before).abs() * is_reversed).sum() / is_reversed.sum().clamp(min=1)


class SignAwareTotalVariation(nn.Module):
    """Penalises differences, between neighbouring voxels or between channels, whose sign a generator reversed.

    Each spatial axis and each pair of channels adds the mean change of its reversed differences.

    Args:
        spatial: the weight of each spatial axis.
        channel: the weight of each pair of channels.
    """

    def __init__(self, *, spatial: float = 1.0, channel: float = 1.0) -> None:
        super().__init__()
        self.spatial = spatial
        self.channel = channel

    def forward(self, image: Tensor, canonical: Tensor) -> Tensor:
        """Return the scalar loss of a generator's input `image` and output `canonical`, both (B, C, *spatial)."""
        loss = canonical.new_zeros(())
        for axis in range(2, image.ndim):
            loss = loss + self.spatial * _compute_reversal_penalty(image.diff(dim=axis), canonical.diff(dim=axis))
        # A single-channel image has no channel difference that could be reversed.
        for first, second in combinations(range(image.shape[1]), 2):
            before = image[:, first] - image[:, second]
            after = canonical[:, first] - canonical[:, second]
            loss = loss + self.channel * _compute_reversal_penalty(before, after)
        return loss
