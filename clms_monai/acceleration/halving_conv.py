"""4×4 convolutions of stride 2, and their transposes, as matrix products.

On a CPU, PyTorch's kernels spend most of their time reordering these large weights. The private functions take
tensors (B, H, W, C).
"""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from clms_monai.acceleration.eligibility import get_original_class, must_be_called
from clms_monai.runtime.devices import get_autocast_dtype

_MIN_FILTER_COUNTS = {torch.float32: 128, torch.bfloat16: 512}  # PyTorch's kernels are faster for smaller layers


def is_halving_conv(layer: Any) -> bool:
    """Return whether `layer` has the class and geometry that `forward_halving_conv` implements."""
    return (
        get_original_class(layer) in (nn.Conv2d, nn.ConvTranspose2d)
        and (layer.kernel_size, layer.stride, layer.padding) == ((4, 4), (2, 2), (1, 1))
        and (layer.dilation, layer.output_padding, layer.groups) == ((1, 1), (0, 0), 1)
        and layer.padding_mode == "zeros"
        and layer.bias is not None
    )


def forward_halving_conv(conv: nn.Conv2d | nn.ConvTranspose2d, x: Tensor) -> Tensor:
    """Return `conv(x)` for `x` (B, C, H, W)."""
    if not _is_eligible(conv, x):
        return get_original_class(conv).forward(conv, x)
    dtype = get_autocast_dtype(x)
    matrix = conv.weight.permute(0, 2, 3, 1).flatten(1).to(dtype)
    bias = conv.get_parameter("bias").to(dtype)
    return _HalvingConv.apply(x.permute(0, 2, 3, 1).to(dtype), matrix, bias, conv.transposed).permute(0, 3, 1, 2)


def _is_eligible(conv: nn.Conv2d | nn.ConvTranspose2d, x: Tensor) -> bool:
    min_filter_count = _MIN_FILTER_COUNTS.get(get_autocast_dtype(x))
    if not x.is_cpu or x.ndim != 4 or min_filter_count is None or must_be_called(conv):
        return False
    has_even_size = x.shape[2] % 2 == 0 and x.shape[3] % 2 == 0
    # The result is channels-last, as PyTorch's own is with channels-last weights.
    is_channels_last = conv.weight.stride(1) == 1
    return len(conv.weight) >= min_filter_count and is_channels_last and (conv.transposed or has_even_size)


def _extract_patches(x: Tensor) -> Tensor:
    """Map (B, H, W, C) to its 4×4 patches of stride 2, (B, H / 2, W / 2, 16 * C)."""
    padded = F.pad(x, (0, 0, 1, 1, 1, 1))
    return padded.unfold(1, 4, 2).unfold(2, 4, 2).permute(0, 1, 2, 4, 5, 3).flatten(3)


def _sum_patches(patches: Tensor) -> Tensor:
    """The adjoint of `_extract_patches`: patches are summed where they overlap."""
    batch_size, rows, columns, _ = patches.shape
    quadrants = patches.view(batch_size, rows, columns, 2, 2, 2, -1)
    padded = patches.new_zeros(batch_size, rows + 1, 2, columns + 1, quadrants.shape[-1])
    for dy, dx in product(range(2), repeat=2):
        padded[:, dy : dy + rows, :, dx : dx + columns] += quadrants[:, :, :, dy, :, dx].transpose(2, 3)
    return padded.view(batch_size, 2 * rows + 2, 2 * columns + 2, -1)[:, 1:-1, 1:-1]


class _HalvingConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(x, matrix)
        ctx.transposed = transposed
        y = _sum_patches(x @ matrix) + bias if transposed else F.linear(_extract_patches(x), matrix, bias)
        return y.detach()  # autograd forbids in-place changes to an output that is a view

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, matrix = ctx.saved_tensors
        if ctx.transposed:
            patches = _extract_patches(grad)
            grad_matrix = x.flatten(0, 2).T @ patches.flatten(0, 2)
            grad_input = patches @ matrix.T
        else:
            grad_matrix = grad.flatten(0, 2).T @ _extract_patches(x).flatten(0, 2)
            grad_input = _sum_patches(grad @ matrix)
        return grad_input, grad_matrix, grad.sum((0, 1, 2)), None
