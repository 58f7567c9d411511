"""Temporarily replace the `forward` of layers by faster equivalents."""

import copyreg
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from clms_monai.acceleration.atrous import forward_atrous_head
from clms_monai.acceleration.eligibility import get_original_class
from clms_monai.acceleration.folding import FoldingPass, find_conv_norm_pairs
from clms_monai.acceleration.halving_conv import forward_halving_conv, is_halving_conv
from clms_monai.networks.deeplab import AtrousHead

type Forward = Callable[..., Any]


@contextmanager
def accelerate(module: nn.Module, *, frozen: bool = False) -> Iterator[None]:
    """Run `module` with faster kernels inside the context. Outputs and gradients change only by rounding.

    Any network is accepted. Layers that no pass recognises, and layers with hooks, run as usual. Parameters and
    state-dict keys are unchanged, and contexts may be nested. A copy made inside the context is an ordinary module.
    Second derivatives are not supported.

    Args:
        frozen: no parameter or buffer of `module` changes inside the context, so passes without gradients may
            cache the folded batch norms.

    Example:
        >>> network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4)).eval()
        >>> with torch.no_grad(), accelerate(network, frozen=True):
        ...     features = network(torch.zeros(1, 1, 8, 8))
    """
    fold_pass = FoldingPass(use_cache=frozen)
    create_subclass: Callable[..., type[nn.Module]] = cache(_create_subclass)
    with ExitStack() as stack:
        stack.callback(fold_pass.disable_cache)
        for layer in module.modules():
            forward = _select_forward(layer, fold_pass)
            if forward is not None:
                stack.callback(setattr, layer, "__class__", type(layer))
                layer.__class__ = create_subclass(get_original_class(layer), forward)
        yield


def _select_forward(layer: nn.Module, fold_pass: FoldingPass) -> Forward | None:
    if find_conv_norm_pairs(layer):
        return fold_pass.forward
    if is_halving_conv(layer):
        return forward_halving_conv
    if get_original_class(layer) is AtrousHead:
        return forward_atrous_head
    return None


def _create_subclass(original_class: type[nn.Module], accelerated_forward: Forward) -> type[nn.Module]:
    """Create a subclass with another `forward`, whose instances are copied and pickled as `original_class`.

    An instance attribute `forward` would be simpler, but would remain in copies after the context ends.
    """

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_exporting = torch.jit.is_tracing() or torch.compiler.is_compiling()
        if is_exporting or kwargs or len(args) != 1:
            return original_class.forward(self, *args, **kwargs)
        return accelerated_forward(self, args[0])

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return copyreg._reconstructor, (original_class, object, None), self.__getstate__()  # type: ignore[attr-defined]

    attributes = {"forward": forward, "__reduce_ex__": reduce, "_unaccelerated_class": original_class}
    return type(original_class.__name__, (original_class,), attributes)
