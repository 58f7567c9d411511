"""The 2D U-Net of Bateson et al. (2022), for the spine and the heart."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.networks.layers import GreyscaleAwareConv2d, create_class_head


class ConvBlock(nn.Module):
    """A 3×3 convolution, batch norm and PReLU."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = GreyscaleAwareConv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.activation = nn.PReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(x)))


def _create_block_pair(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(ConvBlock(in_channels, out_channels, stride), ConvBlock(out_channels, out_channels))


class BatesonUNet(nn.Module):
    """A U-Net with two `ConvBlock`s at each level and a residual block at the deepest.

    Args:
        widths: the number of channels of each level.
    """

    def __init__(
        self, *, in_channels: int = 1, out_channels: int = 1, widths: Sequence[int] = (32, 64, 128, 256)
    ) -> None:
        super().__init__()
        *encoder_widths, bottleneck_width = widths
        self.down = nn.ModuleList(
            _create_block_pair(fine, coarse, stride=2 if level else 1)
            for level, (fine, coarse) in enumerate(pairwise([in_channels, *encoder_widths]))
        )
        self.enter = ConvBlock(encoder_widths[-1], bottleneck_width, stride=2)
        self.residual = _create_block_pair(bottleneck_width, bottleneck_width)
        self.leave = ConvBlock(bottleneck_width, bottleneck_width)
        self.up = nn.ModuleList(
            nn.ModuleDict({"enlarge": _create_block_pair(coarse, fine), "merge": _create_block_pair(2 * fine, fine)})
            for coarse, fine in pairwise(widths[::-1])
        )
        self.head = create_class_head(widths[0], out_channels)

    def forward(self, image: Tensor) -> Tensor:
        """Map `image` (B, 1 or in_channels, H, W) of any size to logits (B, out_channels, H, W)."""
        x = image
        skips = []
        for level in self.down:
            x = level(x)
            skips.append(x)
        x = self.enter(x)
        x = self.leave(x + self.residual(x))
        for level, skip in zip(self.up, reversed(skips), strict=True):
            x = level.get_submodule("enlarge")(F.interpolate(x, skip.shape[2:]))
            x = level.get_submodule("merge")(torch.cat([skip, x], dim=1))
        return self.head(x).float()
