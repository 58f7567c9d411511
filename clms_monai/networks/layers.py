"""Layers that several networks share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.errors import InputError

SIZE_MULTIPLE = 32  # a network with five downsampling steps needs input sizes that are multiples of this


class GreyscaleAwareConv2d(nn.Conv2d):
    """A convolution that also accepts a single channel, as if it were repeated to `in_channels`."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if input.shape[1] == 1:
            # With one channel, only these strides make the output channels-last, in which pooling is much faster.
            weight = weight.permute(0, 2, 3, 1).sum(3, keepdim=True).permute(0, 3, 1, 2)
        return super()._conv_forward(input, weight, bias)


def create_strided_conv(in_channels: int, out_channels: int, spatial_dims: int, transposed: bool = False) -> nn.Module:
    """Create a 4×4 convolution that halves H and W, or doubles them if `transposed`.

    In 3D the kernel spans three slices and D is unchanged, so patches may have any number of slices.
    """
    if spatial_dims == 2:
        layer_2d = nn.ConvTranspose2d if transposed else nn.Conv2d
        return layer_2d(in_channels, out_channels, kernel_size=4, stride=2, padding=1)
    if spatial_dims == 3:
        layer_3d = nn.ConvTranspose3d if transposed else nn.Conv3d
        return layer_3d(in_channels, out_channels, kernel_size=(4, 4, 3), stride=(2, 2, 1), padding=1)
    raise InputError(f"spatial_dims must be 2 or 3, got {spatial_dims!r}.")


def pad_in_plane(batch: Tensor, rows: int, columns: int) -> Tensor:
    """Append `rows` and `columns` to (B, C, H, W) or (B, C, H, W, D) by replicating the border."""
    if not any((rows, columns)):
        return batch
    slice_padding = (0, 0) if batch.ndim == 5 else ()
    return F.pad(batch, (*slice_padding, 0, columns, 0, rows), mode="replicate")


def create_class_head(in_channels: int, out_channels: int) -> nn.Conv2d:
    """Create a 1×1 output layer whose bias favours the background, so that short runs converge sooner."""
    head = nn.Conv2d(in_channels, out_channels, 1)
    nn.init.normal_(head.weight, std=in_channels**-0.5)
    bias = torch.full([out_channels], -3.0)
    if out_channels > 1:
        bias[0] = 0
    head.bias = nn.Parameter(bias)
    return head
