"""Data-parallel training: each process draws its own part of a batch, and gradients are averaged."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from clms_monai.methods.base import Batch, Losses, Stage, Update
from clms_monai.models.model import SegmentationModel
from clms_monai.networks.norms import find_batch_norms


class _Objective(nn.Module):
    """An update's loss function as a module that owns the update's parameters."""

    def __init__(self, update: Update) -> None:
        super().__init__()
        groups = update.optimizer.param_groups
        self.weights = nn.ParameterList(weight for group in groups for weight in group["params"])
        self.compute_losses = update.losses

    def forward(self, batch: Batch) -> Losses:
        return self.compute_losses(batch)


def distribute_stage(stage: Stage) -> Stage:
    """Return `stage` with updates that average their gradients over all processes."""
    updates = [
        replace(update, losses=DistributedDataParallel(_Objective(update), find_unused_parameters=True))
        for update in stage.updates
    ]
    return replace(stage, updates=updates)


def synchronise_batch_norm(model: SegmentationModel) -> SegmentationModel:
    """On CUDA, make the batch statistics of `model` span all processes. `SyncBatchNorm` does not run on a CPU."""
    if model.device.type != "cuda":
        return model
    return model.replace(network=nn.SyncBatchNorm.convert_sync_batchnorm(model.network))


@torch.no_grad()
def average_running_statistics(module: nn.Module) -> None:
    """Average the running statistics of the unsynchronised batch-norm layers in training mode over all processes."""
    norms = [norm for norm in find_batch_norms(module) if norm.training and not isinstance(norm, nn.SyncBatchNorm)]
    buffers = [norm.get_buffer(name) for norm in norms for name in ("running_mean", "running_var")]
    if not buffers:
        return
    total = torch.cat(buffers)
    dist.all_reduce(total)
    for buffer, values in zip(buffers, total.split([len(buffer) for buffer in buffers]), strict=True):
        buffer.copy_(values / dist.get_world_size())
