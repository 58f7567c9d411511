"""The normalisation layers of a network, and their running statistics."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

BatchNorm = nn.modules.batchnorm._BatchNorm
NORM_CLASSES = (nn.modules.batchnorm._NormBase, nn.GroupNorm)


def find_batch_norms(network: nn.Module) -> list[BatchNorm]:
    """Return the batch-norm layers that track running statistics."""
    return [module for module in network.modules() if isinstance(module, BatchNorm) and module.track_running_stats]


def get_norm_parameters(network: nn.Module) -> list[nn.Parameter]:
    """Return the affine parameters of all batch, instance and group norms."""
    return [
        parameter for layer in network.modules() if isinstance(layer, NORM_CLASSES) for parameter in layer.parameters()
    ]


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode, and restore the mode of each layer on exit."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


def compute_channel_moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean (C,) and the biased variance (C,) of `features` (B, C, *spatial)."""
    axes = [0, *range(2, features.ndim)]
    features = features.float()
    mean = features.mean(axes, keepdim=True)  # several times faster than `var_mean` in channels-last memory
    return mean.flatten(), (features - mean).square().mean(axes)


@torch.no_grad()
def reestimate_batch_norm(network: nn.Module, batches: Iterable[Tensor], *, blend: float = 1.0) -> None:
    """Set the running statistics to those of all `batches` pooled, and leave `network` in evaluation mode.

    Args:
        batches: inputs (B, C, *spatial) of `network`.
        blend: the weight of the new statistics; the previous ones have weight 1 - `blend`.
    """
    network.eval()
    norms = find_batch_norms(network)
    if not norms:
        return
    previous_means = {norm: norm.get_buffer("running_mean").clone() for norm in norms}
    previous_variances = {norm: norm.get_buffer("running_var").clone() for norm in norms}
    batch_sums: dict[nn.Module, list[Tensor]] = {}

    def record_sums(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        mean, variance = (moment.double() for moment in compute_channel_moments(inputs[0]))
        count = inputs[0][:, 0].numel()
        sums = count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        batch_sums.setdefault(norm, []).append(sums)

    with ExitStack() as hooks:
        for norm in norms:
            norm.train()
            hooks.enter_context(norm.register_forward_pre_hook(record_sums))
        for images in batches:
            network(images)
    for norm in norms:
        if norm not in batch_sums:
            continue
        count, total, total_of_squares = torch.stack(batch_sums[norm]).sum(0)
        mean = total / count
        variance = total_of_squares / count - mean.square()
        norm.get_buffer("running_mean").copy_(previous_means[norm].lerp(mean.float(), blend))
        norm.get_buffer("running_var").copy_(previous_variances[norm].lerp(variance.float(), blend))
    network.eval()


@torch.no_grad()
def match_batch_norm(student: nn.Module, teacher: nn.Module, batches: Sequence[Tensor]) -> None:
    """Set the running statistics of `student`, so that its normalised features have the moments of `teacher`'s.

    The two have the same batch-norm layers, and differ in what they do to their input. If they do the same, the
    student gets the teacher's statistics.

    Args:
        batches: inputs (B, C, *spatial) of both.
    """
    measured_teacher = copy.deepcopy(teacher)
    reestimate_batch_norm(measured_teacher, batches)
    reestimate_batch_norm(student, batches)
    for norm, stored, measured in zip(*map(find_batch_norms, (student, teacher, measured_teacher)), strict=True):
        mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
        variance_ratio = (variance + norm.eps) / (measured.get_buffer("running_var") + norm.eps)
        mean += (stored.get_buffer("running_mean") - measured.get_buffer("running_mean")) * variance_ratio.sqrt()
        variance.copy_(((stored.get_buffer("running_var") + norm.eps) * variance_ratio - norm.eps).clamp(min=0))
