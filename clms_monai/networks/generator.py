"""The image generator of CLMS."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.networks.layers import create_strided_conv, pad_in_plane
from clms_monai.transforms.slices import apply_per_slice


def _apply_instance_norm(x: Tensor) -> Tensor:
    # Unlike `instance_norm`, both keep the channels-last memory format. Batch norm has the faster backward pass.
    if x.requires_grad and not torch.jit.is_tracing():
        return torch.cat([F.batch_norm(sample, None, None, training=True) for sample in x.split(1)])
    return F.group_norm(x, x.shape[1])


class Generator(nn.Module):
    """A U-Net whose tanh output is averaged with its input.

    Args:
        channels: the number of output channels. A single-channel image is repeated to that many.
        widths: the number of channels of each level. Each level halves H and W.
        spatial_dims: 2 or 3. A 2D generator translates a 3D batch slice by slice.
    """

    def __init__(
        self, *, channels: int = 3, widths: Sequence[int] = (64, 128, 256, 512, 512, 512, 512), spatial_dims: int = 2
    ) -> None:
        super().__init__()
        self.channels = channels
        self.widths = list(widths)
        self.spatial_dims = spatial_dims
        levels = list(pairwise([channels, *widths]))
        self.down = nn.ModuleList(create_strided_conv(fine, coarse, spatial_dims) for fine, coarse in levels)
        self.up = nn.ModuleList()
        for index, (fine, coarse) in enumerate(levels):
            has_skip = index < len(levels) - 1
            in_channels = 2 * coarse if has_skip else coarse
            self.up.append(create_strided_conv(in_channels, fine, spatial_dims, transposed=True))
        for conv in [*self.down, *self.up]:
            nn.init.normal_(conv.get_parameter("weight"), std=0.02)
            nn.init.zeros_(conv.get_parameter("bias"))

    def arguments(self) -> dict[str, object]:
        """Return the constructor arguments that a model directory stores."""
        arguments: dict[str, object] = {"channels": self.channels, "widths": self.widths}
        if self.spatial_dims == 3:
            arguments["spatial_dims"] = 3
        return arguments

    def forward(self, image: Tensor) -> Tensor:
        """Translate `image` (B, 1 or channels, *spatial) of any size to (B, channels, *spatial), both in [-1, 1]."""
        if self.spatial_dims == 2:
            return apply_per_slice(self._translate, image)
        return self._translate(image)

    def _translate(self, image: Tensor) -> Tensor:
        image = image.expand(-1, self.channels, *[-1] * self.spatial_dims)
        height, width = image.shape[2:4]
        multiple = 2 ** len(self.down)
        x = pad_in_plane(image, -height % multiple, -width % multiple)
        x = x.contiguous(memory_format=torch.channels_last if self.spatial_dims == 2 else torch.channels_last_3d)

        first_conv, *middle_convs, last_conv = self.down
        skips = [first_conv(x)]
        for conv in middle_convs:
            skips.append(_apply_instance_norm(conv(F.leaky_relu(skips[-1], 0.2))))
        x = last_conv(F.leaky_relu(skips[-1], 0.2)).relu()

        output_conv, *up_convs = self.up
        for conv in reversed(up_convs):
            # A ReLU after the concatenation would pass a strided gradient to the norm, which is slow.
            x = torch.cat([skips.pop().relu(), _apply_instance_norm(conv(x)).relu_()], dim=1)
        output = output_conv(x)[:, :, :height, :width]
        return (output.float().tanh() + image) / 2
