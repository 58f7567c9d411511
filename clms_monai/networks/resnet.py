"""ResNet backbones with torchvision's parameter names."""

from monai.utils import look_up_option
from torch import Tensor, nn

from clms_monai.networks.layers import GreyscaleAwareConv2d


def _create_conv(in_channels: int, out_channels: int, kernel: int, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
    padding = dilation * (kernel // 2)
    conv = GreyscaleAwareConv2d(in_channels, out_channels, kernel, stride, padding, dilation, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _create_shortcut(in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    if stride == 1 and in_channels == out_channels:
        return nn.Sequential()
    return nn.Sequential(_create_conv(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels))


class BasicBlock(nn.Module):
    """Two 3×3 convolutions, with one of `dilations` each, and a shortcut."""

    def __init__(self, in_channels: int, width: int, stride: int = 1, dilations: tuple[int, int] = (1, 1)) -> None:
        super().__init__()
        self.out_channels = width
        self.conv1 = _create_conv(in_channels, width, 3, stride, dilations[0])
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _create_conv(width, width, 3, 1, dilations[1])
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = _create_shortcut(in_channels, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y))
        return y.add_(self.downsample(x)).relu_()


class Bottleneck(nn.Module):
    """A 1×1, a 3×3 and a 1×1 convolution, and a shortcut. `strides` are those of the first two convolutions."""

    def __init__(self, in_channels: int, width: int, strides: tuple[int, int], dilation: int) -> None:
        super().__init__()
        self.out_channels = 4 * width
        self.conv1 = _create_conv(in_channels, width, 1, strides[0])
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _create_conv(width, width, 3, strides[1], dilation)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = _create_conv(width, self.out_channels, 1)
        self.bn3 = nn.BatchNorm2d(self.out_channels)
        self.downsample = _create_shortcut(in_channels, self.out_channels, max(strides))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        y = self.bn3(self.conv3(y))
        return y.add_(self.downsample(x)).relu_()


_ARCHITECTURES = {
    "resnet18": (BasicBlock, (2, 2, 2, 2)),
    "resnet34": (BasicBlock, (3, 4, 6, 3)),
    "resnet50": (Bottleneck, (3, 4, 6, 3)),
    "resnet101": (Bottleneck, (3, 4, 23, 3)),
}


class ResNet(nn.Module):
    """A ResNet without its classifier.

    Args:
        name: resnet18, resnet34, resnet50 or resnet101.
        in_channels: the number of image channels. A single channel is always accepted, as if repeated.
        stages: how many of the four stages to build.
        dilated: dilate the last two stages instead of striding, for an output stride of 8.
        variant: `timm` computes the same features as timm's ResNets, which ImageNet weights require. `deeplab`
            follows DeepLab-v2 and the CLMS authors' release: bottlenecks stride in the first 1×1 convolution and, if
            `dilated`, pooling rounds up and a stage's first block has the stage's dilation. Both variants have the
            same parameter names and shapes, so weights must be loaded into the variant that they were trained in.
    """

    def __init__(
        self, name: str, *, in_channels: int = 3, stages: int = 4, dilated: bool = False, variant: str = "deeplab"
    ) -> None:
        super().__init__()
        self.block_type, block_counts = look_up_option(name, _ARCHITECTURES)
        self.name = name
        self.variant = look_up_option(variant, ("deeplab", "timm"))
        self.conv1 = _create_conv(in_channels, 64, 7, 2)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1, ceil_mode=dilated and variant == "deeplab")
        self.widths: list[int] = []

        strides = (1, 2, 1, 1) if dilated else (1, 2, 2, 2)
        dilations = (1, 1, 2, 4) if dilated else (1, 1, 1, 1)
        channels = 64
        for index, block_count in enumerate(block_counts[:stages]):
            width = 64 * 2**index
            dilation = dilations[index]
            first_dilation = dilations[max(0, index - 1)] if variant == "timm" else dilation
            blocks = [self._create_block(channels, width, strides[index], (first_dilation, dilation))]
            channels = blocks[0].out_channels
            for _ in range(block_count - 1):
                blocks.append(self._create_block(channels, width, 1, (dilation, dilation)))
            self.add_module(f"layer{index + 1}", nn.Sequential(*blocks))
            self.widths.append(channels)

    def _create_block(
        self, in_channels: int, width: int, stride: int, dilations: tuple[int, int]
    ) -> BasicBlock | Bottleneck:
        if self.block_type is BasicBlock:
            return BasicBlock(in_channels, width, stride, dilations)
        strides = (1, stride) if self.variant == "timm" else (stride, 1)
        return Bottleneck(in_channels, width, strides, dilations[0])

    def get_stages(self) -> list[nn.Module]:
        """Return the stages, from the finest to the coarsest."""
        return [self.get_submodule(f"layer{index + 1}") for index in range(len(self.widths))]

    def forward(self, x: Tensor) -> list[Tensor]:
        """Map images (B, C, H, W) to one feature map for each stage, with `widths` channels."""
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        features = []
        for stage in self.get_stages():
            x = stage(x)
            features.append(x)
        return features
