"""Operations on boolean masks on any device. On the CPU they use NumPy, which is several times faster at them."""

import numpy as np
import torch


def is_on_cpu(tensor: torch.Tensor) -> bool:
    """Select the code path. Tests patch this function to run the GPU path on CPU tensors."""
    return tensor.device.type == "cpu"


def select_value(label_map: torch.Tensor, value: int) -> torch.Tensor:
    """Return `label_map == value`."""
    return torch.from_numpy(label_map.numpy() == value) if is_on_cpu(label_map) else label_map == value


def intersect_masks(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return `first & second`. PyTorch vectorises this for bytes on the CPU, but not for booleans."""
    return (first.view(torch.uint8) & second.view(torch.uint8)).view(torch.bool)


def unite_masks(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return `first | second`, computed on bytes as in `intersect_masks`."""
    return (first.view(torch.uint8) | second.view(torch.uint8)).view(torch.bool)


def count_voxels(mask: torch.Tensor) -> int:
    return int(np.count_nonzero(mask.numpy()) if is_on_cpu(mask) else mask.count_nonzero())


def count_voxels_per_slice(mask: torch.Tensor, axis: int) -> np.ndarray:
    """Return the foreground count of each slice along `axis`, (slices,)."""
    if is_on_cpu(mask):
        return mask.numpy().view(np.uint8).sum(_get_other_axes(mask, axis), dtype=np.uint32)
    return mask.count_nonzero(_get_other_axes(mask, axis)).cpu().numpy()


def find_foreground_indices(mask: torch.Tensor) -> torch.Tensor:
    """Return the indices of the foreground voxels, (voxels, axes)."""
    if is_on_cpu(mask):
        return torch.from_numpy(np.stack(np.unravel_index(np.flatnonzero(mask.numpy()), mask.shape), axis=1))
    return mask.nonzero()


def compute_bounding_box(mask: torch.Tensor, margin: int = 0) -> tuple[slice, ...]:
    """Return the smallest box around the foreground, extended by `margin` voxels; one voxel if `mask` is empty."""
    box: tuple[slice, ...] = ()
    for axis in range(mask.ndim):
        # PyTorch vectorises reductions over bytes on the CPU, but not over booleans.
        occupied = mask[box].view(torch.uint8).amax(_get_other_axes(mask, axis)).nonzero()[:, 0]
        if len(occupied) == 0:
            return (slice(0, 1),) * mask.ndim
        box += (slice(max(0, int(occupied[0]) - margin), int(occupied[-1]) + 1 + margin),)
    return box


def _get_other_axes(mask: torch.Tensor, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(mask.ndim) if other != axis)
