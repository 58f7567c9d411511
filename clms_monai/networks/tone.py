"""An image translator without learned parameters."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.runtime.devices import full_precision
from clms_monai.transforms.augment import apply_gaussian_blur
from clms_monai.transforms.slices import apply_per_slice

_CELL_COUNT = 16
_BLUR_MATRIX = apply_gaussian_blur(torch.eye(_CELL_COUNT)[:, None, :, None], 1.5)[:, 0, :, 0]


def _create_pooling_matrix(length: int) -> Tensor:
    """Return each pixel's weight in each blurred cell, (length, 16). Unlike adaptive pooling, this exports to ONNX."""
    pixels = torch.arange(length)[:, None]
    cells = torch.arange(_CELL_COUNT)
    ends_after_cell_start = (pixels + 1) * _CELL_COUNT > cells * length
    starts_before_cell_end = pixels * _CELL_COUNT < (cells + 1) * length
    overlap = (ends_after_cell_start & starts_before_cell_end).float()
    return overlap / overlap.sum(0) @ _BLUR_MATRIX


class ToneTranslator(nn.Module):
    """Corrects the bias field of each slice, then scales each of its channels to the source's mean brightness.

    Args:
        brightness: the source's mean of each channel, from 0 to 1.
        flatten: the power of the local mean that is divided out: 0 keeps the bias field, 1 removes it.
    """

    def __init__(self, *, brightness: Sequence[float], flatten: float = 0.5) -> None:
        super().__init__()
        self.brightness = list(brightness)
        self.flatten = flatten

    def arguments(self) -> dict[str, object]:
        """Return the constructor arguments that a model directory stores."""
        return {"brightness": self.brightness, "flatten": self.flatten}

    def forward(self, image: Tensor) -> Tensor:
        """Translate `image` (B, C, H, W) or (B, C, H, W, D), in [-1, 1], to the same shape and range."""
        with full_precision(image):
            return apply_per_slice(self._translate, image)

    def _translate(self, image: Tensor) -> Tensor:
        x = ((image + 1) / 2).clamp(min=0)
        row_pooling = _create_pooling_matrix(x.shape[2]).t().to(x, non_blocking=True)
        column_pooling = _create_pooling_matrix(x.shape[3]).to(x, non_blocking=True)
        pooled = row_pooling @ x @ column_pooling
        # The offset prevents background noise from being amplified to the intensity of tissue.
        bias_field = F.interpolate(pooled, x.shape[2:], mode="bilinear") + 0.05 * x.mean((2, 3), keepdim=True) + 1e-4
        x = x / bias_field**self.flatten
        brightness = torch.tensor(self.brightness).to(x, non_blocking=True).view(-1, 1, 1)
        gain = brightness / (x.mean((2, 3), keepdim=True) + 1e-4)
        return (x * gain).clamp(0, 1) * 2 - 1
