"""DeepLab-v2 (Chen et al. 2018), the segmentation network of the CLMS paper."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.networks.resnet import ResNet


class AtrousHead(nn.ModuleList):
    """The sum of parallel 3×3 convolutions, one for each dilation in `rates`."""

    def __init__(self, in_channels: int, out_channels: int, rates: Sequence[int]) -> None:
        super().__init__(nn.Conv2d(in_channels, out_channels, 3, padding=rate, dilation=rate) for rate in rates)
        self.rates = tuple(rates)

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, in_channels, H, W) to float32 logits (B, out_channels, H, W)."""
        return torch.stack([branch(features).float() for branch in self]).sum(0)


class DeepLabV2(nn.Module):
    """A dilated ResNet and an atrous head.

    Args:
        backbone: resnet18, resnet34, resnet50 or resnet101.
        backbone_variant: `timm` for ImageNet weights, `deeplab` for weights of the CLMS authors' release.
        rates: the dilations of the head.

    Example:
        >>> DeepLabV2(backbone="resnet18")(torch.zeros(2, 3, 64, 64)).shape
        torch.Size([2, 1, 64, 64])
    """

    def __init__(
        self,
        *,
        backbone: str = "resnet101",
        backbone_variant: str = "deeplab",
        in_channels: int = 3,
        out_channels: int = 1,
        rates: Sequence[int] = (6, 12, 18, 24),
    ) -> None:
        super().__init__()
        self.backbone = ResNet(backbone, in_channels=in_channels, dilated=True, variant=backbone_variant)
        self.head = AtrousHead(self.backbone.widths[-1], out_channels, rates)

    def forward(self, image: Tensor) -> Tensor:
        """Map `image` (B, 1 or in_channels, H, W) of any size to logits (B, out_channels, H, W)."""
        logits = self.head(self.backbone(image)[-1])
        return F.interpolate(logits, image.shape[2:], mode="bilinear", align_corners=True)
