"""Float32 convolutions with many channels on a CPU, as matrix products."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from clms_monai.acceleration import winograd
from clms_monai.runtime.devices import get_autocast_dtype

_MIN_CHANNEL_COUNT = 256
_MIN_PIXEL_COUNT = 1024


def is_wide_conv(conv: nn.Conv2d, x: Tensor) -> bool:
    """Return whether `WideConv` implements `conv` for the input `x`, and is faster than PyTorch's kernel."""
    if min(conv.weight.shape[:2]) < _MIN_CHANNEL_COUNT or conv.kernel_size not in ((1, 1), (3, 3)):
        return False
    if not x.is_cpu or x.ndim != 4 or get_autocast_dtype(x) != torch.float32:
        return False
    dilation = conv.dilation[0]
    padding = dilation * (conv.kernel_size[0] // 2)
    return (
        (conv.stride, conv.padding, conv.dilation) == ((1, 1), (padding, padding), (dilation, dilation))
        and (conv.groups, conv.padding_mode, conv.in_channels) == (1, "zeros", x.shape[1])
        and x.shape[2] * x.shape[3] >= _MIN_PIXEL_COUNT
        and x.is_contiguous(memory_format=torch.channels_last)  # as the result is
    )


class WideConv(torch.autograd.Function):
    """`scale` * convolution + `shift`, for 1×1 or 3×3 kernels with stride 1 and "same" padding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight, scale)  # saving `scaled_weight` would keep a second copy of the network
        ctx.dilation = dilation
        scaled_weight = weight * scale
        x = x.permute(0, 2, 3, 1)
        y = x @ scaled_weight.flatten(1).T if weight.shape[2] == 1 else winograd.convolve(x, scaled_weight, dilation)
        y = y.contiguous().add_(shift).permute(0, 3, 1, 2)
        return y.detach()  # autograd forbids in-place changes to an output that is a view

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        x = x.permute(0, 2, 3, 1)
        grad = grad.permute(0, 2, 3, 1)
        scaled_weight = weight * scale
        if weight.shape[2] == 1:
            grad_input = grad @ scaled_weight.flatten(1)
            grad_scaled_weight = (grad.flatten(0, 2).T @ x.flatten(0, 2)).view_as(weight)
        else:
            grad_input = winograd.convolve(grad, scaled_weight.flip(2, 3).transpose(0, 1), ctx.dilation)
            grad_scaled_weight = winograd.compute_weight_gradient(x, grad, ctx.dilation)
        grad_scale = (grad_scaled_weight * weight).sum((1, 2, 3), keepdim=True)
        return grad_input.permute(0, 3, 1, 2), grad_scaled_weight * scale, grad_scale, grad.sum((0, 1, 2)), None
