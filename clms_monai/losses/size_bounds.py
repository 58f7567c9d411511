"""The size constraint of CDA (Bateson et al. 2021)."""

from torch import Tensor, nn

from clms_monai.transforms.class_maps import foreground_probabilities

_REFERENCE_PIXEL_COUNT = 256**2


class SizeBoundsLoss(nn.Module):
    """The squared distance of each class's soft size from an interval.

    The published penalty grows with the number of pixels; this is its value at 256×256, for any input size.
    """

    def forward(self, logits: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """Return the scalar loss of `logits` (B, C, *spatial). The bounds (B, K) are fractions of a sample's voxels."""
        fractions = foreground_probabilities(logits).flatten(2).mean(2)
        return _REFERENCE_PIXEL_COUNT * (fractions - fractions.clamp(lower, upper)).square().mean()
