"""The shallow image normaliser of Karani et al. 2021."""

import torch
from torch import Tensor, nn

from clms_monai.transforms.slices import apply_per_slice


class _GaussianActivation(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.width = nn.Parameter(torch.normal(0.2, 0.05, (channels, 1, 1)))

    def forward(self, x: Tensor) -> Tensor:
        return torch.exp(-(x / self.width).square())


class Normaliser(nn.Module):
    """Adds the output of three 2D convolutions to the image. It is initialised as the identity."""

    def __init__(self, *, channels: int = 1) -> None:
        super().__init__()
        output_conv = nn.Conv2d(16, channels, 3, padding=1)
        for parameter in output_conv.parameters():
            nn.init.zeros_(parameter)
        self.change = nn.Sequential(
            nn.Conv2d(channels, 16, 3, padding=1),
            _GaussianActivation(16),
            nn.Conv2d(16, 16, 3, padding=1),
            _GaussianActivation(16),
            output_conv,
        )

    def forward(self, image: Tensor) -> Tensor:
        """Map `image` (B, C, H, W), or each slice of (B, C, H, W, D), to the same shape."""
        return image + apply_per_slice(self.change, image).float()
