"""A U-Net of residual blocks, for retinal vessels."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.networks.layers import create_class_head
from clms_monai.networks.resnet import BasicBlock


class ResUNet(nn.Module):
    """A U-Net with one residual block at each level of the encoder and of the decoder.

    Args:
        widths: the number of channels of each level.
    """

    def __init__(
        self, *, in_channels: int = 3, out_channels: int = 1, widths: Sequence[int] = (64, 128, 256, 512)
    ) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            BasicBlock(fine, coarse, stride=2 if level else 1)
            for level, (fine, coarse) in enumerate(pairwise([in_channels, *widths]))
        )
        self.up = nn.ModuleList(BasicBlock(coarse + fine, fine) for coarse, fine in pairwise(widths[::-1]))
        self.head = create_class_head(widths[0], out_channels)

    def forward(self, image: Tensor) -> Tensor:
        """Map `image` (B, 1 or in_channels, H, W) of any size to logits (B, out_channels, H, W)."""
        x = image
        skips = []
        for block in self.down:
            x = block(x)
            skips.append(x)
        for block, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = block(torch.cat([skip, F.interpolate(x, skip.shape[2:])], dim=1))
        return self.head(x).float()
