"""One optimiser step, with gradient accumulation."""

from collections.abc import Callable

import torch

from clms_monai.methods.base import Batch, Losses, Update
from clms_monai.runtime.devices import autocast


def apply_update(
    update: Update,
    batch: Batch,
    *,
    device: torch.device,
    chunk: int | None = None,
    report_progress: Callable[[float], None] = lambda fraction: None,
) -> Losses:
    """Take one optimiser step, and return its detached loss terms.

    Args:
        chunk: the maximum number of samples in one pass, unless `update` has its own.
        report_progress: called after each chunk with the fraction of the batch that is done.
    """
    chunk = update.chunk or chunk
    batch_size = len(next(iter(batch.values())))
    totals: Losses = {}
    chunk_size = chunk or batch_size
    for start in range(0, batch_size, chunk_size):
        stop = min(batch_size, start + chunk_size)
        weight = (stop - start) / batch_size
        for keys in update.groups or [list(batch)]:
            # Without `chunk`, the tensors of a batch may differ in length, so they are not sliced.
            inputs = {key: batch[key][start:stop] if chunk else batch[key] for key in keys}
            with autocast(device):
                losses = update.losses(inputs)
            total_loss = torch.stack(list(losses.values())).sum()
            (total_loss * weight).backward()
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss.detach() * weight
        report_progress(stop / batch_size)
    update.optimizer.step()
    update.optimizer.zero_grad()
    return totals
