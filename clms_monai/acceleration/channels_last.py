"""Inference on a CPU in which convolutions and instance norms keep their activations channels-last."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class ChannelsLastInference(TorchFunctionMode):
    """A context in which `conv3d` and `instance_norm` use faster kernels. Outputs change only by rounding.

    It applies to the current thread, and only to float32 tensors on a CPU while gradients are disabled. It caches
    nothing, so weights may change inside the context.

    Example:
        >>> network = torch.nn.Sequential(torch.nn.Conv3d(1, 4, 3), torch.nn.InstanceNorm3d(4))
        >>> with torch.no_grad(), ChannelsLastInference():
        ...     features = network(torch.zeros(1, 1, 8, 8, 8))
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.conv3d and len(args) == 7 and _is_cpu_inference(args[0]):
            return _convolve_3d(*args)
        if func is F.instance_norm and _is_cpu_inference(args[0]):
            return _normalize_instances(*args, **kwargs)
        return func(*args, **kwargs)


def _is_cpu_inference(x: Tensor) -> bool:
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return type(x) is Tensor and x.is_cpu and is_float32 and not torch.is_grad_enabled()


def _convolve_3d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """Always use oneDNN. For a batch of one small window, PyTorch selects a kernel that is several times slower."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    has_per_axis_values = all(isinstance(values, tuple | list) for values in (stride, padding, dilation))
    if not (has_onednn and has_per_axis_values and x.ndim == 5):
        return torch.conv3d(x, weight, bias, stride, padding, dilation, groups)
    # Unlike `contiguous(memory_format=...)`, this also sets the strides of a tensor with one channel.
    voxels = x.movedim(1, -1)
    x = voxels.flatten().view(voxels.shape).movedim(-1, 1)
    return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)


def _normalize_instances(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise `x` (B, C, *spatial) without the two transpositions that `instance_norm` makes of channels-last input.

    `group_norm` also avoids them, but its one-pass float32 variance has errors of several percent on a volume.
    """
    channels_last = x.movedim(1, -1)
    if running_mean is not None or not use_input_stats or not channels_last.is_contiguous():
        return F.instance_norm(x, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    voxels = channels_last.flatten(1, -2)
    centred = voxels - voxels.mean(1, keepdim=True)
    scale = (centred.square().mean(1, keepdim=True) + eps).rsqrt()
    centred *= scale if weight is None else scale * weight
    if bias is not None:
        centred += bias
    return centred.view(channels_last.shape).movedim(-1, 1)
