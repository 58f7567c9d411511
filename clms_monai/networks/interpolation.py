"""Resizing of 2D and 3D batches."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def resize_linear(batch: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (B, C, *spatial) to (B, C, *size) by bilinear or trilinear interpolation."""
    return F.interpolate(batch, list(size), mode="bilinear" if len(size) == 2 else "trilinear")
