"""Apply a 2D operation to every slice of a 3D batch. The slice axis D is the last axis."""

from collections.abc import Callable

from torch import Tensor


def flatten_slices(batch: Tensor) -> Tensor:
    """Reshape (B, C, H, W, D) to (B * D, C, H, W). A 2D batch is returned unchanged."""
    if batch.ndim == 4:
        return batch
    return batch.permute(0, 4, 1, 2, 3).flatten(0, 1)


def apply_per_slice(function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """Apply `function`, which maps 2D batches to 2D batches, to (B, C, H, W) or to each slice of (B, C, H, W, D)."""
    if batch.ndim == 4:
        return function(batch)
    slices = function(flatten_slices(batch))
    return slices.reshape(-1, batch.shape[4], *slices.shape[1:]).permute(0, 2, 3, 4, 1)


def apply_per_channel(function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """Like `apply_per_slice`, for a `function` that treats all channels alike and has parameters for each sample.

    Slices are passed as channels, (B, C * D, H, W), so the batch size stays B.
    """
    if batch.ndim == 4:
        return function(batch)
    planes = function(batch.movedim(4, 2).flatten(1, 2))
    return planes.unflatten(1, (batch.shape[1], batch.shape[4])).movedim(2, 4)
