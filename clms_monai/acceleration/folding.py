"""Fold a batch norm with fixed statistics into the convolution before it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from clms_monai.acceleration.eligibility import get_original_class, must_be_called
from clms_monai.acceleration.wide_conv import WideConv, is_wide_conv
from clms_monai.networks.bateson_unet import ConvBlock
from clms_monai.networks.layers import GreyscaleAwareConv2d
from clms_monai.networks.pyramid import PyramidNet
from clms_monai.networks.resnet import BasicBlock, Bottleneck, ResNet
from clms_monai.runtime.devices import get_autocast_dtype

# For each `forward`, the convolutions whose output it passes only to a batch norm.
_KNOWN_PAIRS: dict[Callable[..., Any], Sequence[tuple[str, str]]] = {
    ResNet.forward: [("conv1", "bn1")],
    BasicBlock.forward: [("conv1", "bn1"), ("conv2", "bn2")],
    Bottleneck.forward: [("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3")],
    ConvBlock.forward: [("conv", "norm")],
    PyramidNet.forward: [("fuse", "fuse_norm")],
}
# Exact classes, because a subclass may compute something else.
_NORM_CLASSES: dict[type, type] = {
    nn.Conv2d: nn.BatchNorm2d,
    GreyscaleAwareConv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}


def find_conv_norm_pairs(parent: nn.Module) -> list[tuple[str, str]]:
    """Return the names of each child convolution of `parent` and the batch norm that alone consumes its output."""
    forward: Any = getattr(get_original_class(parent), "forward", None)  # TorchScript classes have none
    children: dict[str, Any] = parent._modules
    candidates = pairwise(children) if forward is nn.Sequential.forward else _KNOWN_PAIRS.get(forward, ())
    return [
        (conv_name, norm_name)
        for conv_name, norm_name in candidates
        if _NORM_CLASSES.get(get_original_class(children[conv_name])) is type(children[norm_name])
    ]


class FoldingPass:
    """Runs modules with their batch norms folded.

    Args:
        use_cache: reuse folded weights between passes without gradients.
    """

    def __init__(self, *, use_cache: bool) -> None:
        self._cache: dict[tuple[object, ...], tuple[Tensor, Tensor]] | None = {} if use_cache else None

    def disable_cache(self) -> None:
        """Release the folded weights."""
        self._cache = None

    def forward(self, parent: nn.Module, x: Tensor) -> Any:
        """Run the original `forward` of `parent` on a shallow copy in which each foldable pair is one operation."""
        children: dict[str, Any] = dict(parent._modules)
        for conv_name, norm_name in find_conv_norm_pairs(parent):
            conv = children[conv_name]
            norm = children[norm_name]
            has_fixed_statistics = not norm.training and norm.running_mean is not None
            if has_fixed_statistics and not must_be_called(conv) and not must_be_called(norm):
                children[conv_name] = partial(self._convolve, conv, norm)
                children[norm_name] = _return_input
        original_class = get_original_class(parent)
        shallow_copy = object.__new__(original_class)
        vars(shallow_copy).update(vars(parent), _modules=children)
        return original_class.forward(shallow_copy, x)

    def _convolve(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
        """Return `norm(conv(x))`, with the same gradients."""
        if is_wide_conv(conv, x):
            return WideConv.apply(x, conv.weight, *_compute_scale_and_shift(conv, norm), conv.dilation[0])
        cache = self._cache
        if cache is None or torch.is_grad_enabled():
            return conv._conv_forward(x, *_fold_weights(conv, norm, conv.weight.dtype))
        dtype = get_autocast_dtype(x)
        key = (conv, norm, x.device, dtype)
        if key not in cache:
            cache[key] = _fold_weights(conv, norm, dtype)
        return conv._conv_forward(x, *cache[key])


def _return_input(x: Tensor) -> Tensor:
    return x


def _fold_weights(conv: nn.Conv2d, norm: nn.BatchNorm2d, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale, shift = _compute_scale_and_shift(conv, norm)
    return (conv.weight * scale).to(dtype), shift.to(dtype)


def _compute_scale_and_shift(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the factor (C, 1, ...) for `conv.weight` and the bias (C,) of the folded convolution."""
    scale = (norm.get_buffer("running_var") + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = norm.weight * scale
    mean = norm.get_buffer("running_mean")
    if conv.bias is not None:
        mean = mean - conv.bias
    shift = -mean * scale
    if norm.bias is not None:
        shift = shift + norm.bias
    return scale.view(-1, *[1] * (conv.weight.ndim - 1)), shift
