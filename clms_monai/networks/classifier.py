"""A binary classifier of masks, such as for Plus disease from a vessel map."""

from torch import Tensor, nn

from clms_monai.networks.resnet import ResNet


class MaskClassifier(nn.Module):
    """A ResNet, global average pooling and a linear layer."""

    def __init__(self, *, in_channels: int = 1, backbone: str = "resnet18", stages: int = 4) -> None:
        super().__init__()
        self.backbone = ResNet(backbone, in_channels=in_channels, stages=stages)
        self.head = nn.Linear(self.backbone.widths[-1], 1)

    def forward(self, masks: Tensor) -> Tensor:
        """Map `masks` (B, in_channels, H, W) to logits (B,)."""
        features = self.backbone(masks)[-1].mean((2, 3))
        return self.head(features)[:, 0].float()
