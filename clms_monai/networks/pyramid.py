"""A ResNet with a small feature-pyramid decoder: the 2D network of the compact preset."""

import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.networks.layers import create_class_head
from clms_monai.networks.resnet import ResNet


class PyramidNet(nn.Module):
    """Sums the features of all ResNet stages, from coarse to fine.

    Args:
        backbone: resnet18, resnet34, resnet50 or resnet101.
        backbone_variant: `timm` or `deeplab`. ImageNet weights of resnet50 and resnet101 require `timm`.
        stages: the number of ResNet stages, at most 4.
        width: the number of decoder channels.
    """

    def __init__(
        self,
        *,
        backbone: str = "resnet18",
        backbone_variant: str = "deeplab",
        in_channels: int = 3,
        out_channels: int = 1,
        stages: int = 4,
        width: int = 32,
    ) -> None:
        super().__init__()
        self.backbone = ResNet(backbone, in_channels=in_channels, stages=stages, variant=backbone_variant)
        self.lateral = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in self.backbone.widths)
        self.fuse = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.fuse_norm = nn.BatchNorm2d(width)
        self.head = create_class_head(width, out_channels)

    def forward(self, image: Tensor) -> Tensor:
        """Map `image` (B, 1 or in_channels, H, W) of any size to logits (B, out_channels, H, W)."""
        levels = [lateral(features) for lateral, features in zip(self.lateral, self.backbone(image), strict=True)]
        x = levels.pop()
        for finer in reversed(levels):
            x = finer + F.interpolate(x, finer.shape[2:], mode="bilinear")
        logits = self.head(self.fuse_norm(self.fuse(x)).relu_())
        return F.interpolate(logits.float(), image.shape[2:], mode="bilinear")
