"""The discriminator of AdaptSegNet."""

from itertools import pairwise

from torch import Tensor, nn

from clms_monai.networks.layers import create_strided_conv, pad_in_plane

_OUTPUT_STRIDE = 32


class Discriminator(nn.Sequential):
    """Five convolutions with an in-plane stride of 2.

    Args:
        classes: the number of input channels.
        width: the number of channels of the first layer.
        spatial_dims: 2 or 3.
    """

    def __init__(self, *, classes: int, width: int = 64, spatial_dims: int = 2) -> None:
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise([classes, width, 2 * width, 4 * width, 8 * width, 1]):
            layers.append(create_strided_conv(in_channels, out_channels, spatial_dims))
            layers.append(nn.LeakyReLU(0.2))
        super().__init__(*layers[:-1])

    def forward(self, probabilities: Tensor) -> Tensor:
        """Map (B, classes, H, W[, D]) to logits (B, 1, H // 32, W // 32[, D]). H and W are padded to at least 32."""
        rows, columns = (max(0, _OUTPUT_STRIDE - length) for length in probabilities.shape[2:4])
        return super().forward(pad_in_plane(probabilities, rows, columns))
