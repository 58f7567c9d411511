"""Surfaces of boolean masks and the distances between them, on the device that holds the masks."""

import torch
from scipy.spatial import KDTree

from clms_monai.evaluation import voxels

PAIRS_PER_CHUNK = 2**24  # 128 MB of float64 distances at a time


def find_surface_voxels(mask: torch.Tensor, ignored: torch.Tensor | None = None) -> torch.Tensor:
    """Return the indices (voxels, axes) of the foreground that shares a face with the background or the array's edge.

    `ignored` voxels, which must lie outside `mask`, are neither foreground nor background.
    """
    not_background = (mask if ignored is None else voxels.unite_masks(mask, ignored)).view(torch.uint8)
    inner_box = (slice(1, -1),) * mask.ndim
    interior = mask.view(torch.uint8)[inner_box].clone()
    for axis in range(mask.ndim):
        for neighbour in (slice(None, -2), slice(2, None)):
            interior &= not_background[(*inner_box[:axis], neighbour, *inner_box[axis + 1 :])]
    surface = mask.view(torch.uint8).clone(memory_format=torch.contiguous_format)
    surface[inner_box] ^= interior
    return voxels.find_foreground_indices(surface.view(torch.bool))


def compute_distances_by_tree(points: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the distance from each of `points` (N, axes) to the nearest of `targets` (M, axes), with a k-d tree."""
    tree = KDTree(targets.numpy(), leafsize=32, balanced_tree=False, compact_nodes=False)
    return torch.from_numpy(tree.query(points.numpy())[0])


def compute_distances_by_chunks(points: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return what `compute_distances_by_tree` does, with matrix products on the device of `points`."""
    squared_norms = targets.square().sum(1)
    nearest_indices = [
        torch.addmm(squared_norms, chunk, targets.T, alpha=-2).argmin(1)
        for chunk in points.split(max(1, PAIRS_PER_CHUNK // len(targets)))
    ]
    # The expanded square only selects the neighbour. As a distance, it would lose precision near zero.
    return (points - targets[torch.cat(nearest_indices)]).norm(dim=1)


def compute_surface_distances(
    first: torch.Tensor, second: torch.Tensor, axis_steps: torch.Tensor, ignored: torch.Tensor | None = None
) -> list[torch.Tensor]:
    """Return the distances from each surface voxel of `first` to the surface of `second`, and the reverse.

    Args:
        first: boolean, (*spatial).
        second: boolean, (*spatial).
        axis_steps: float64. Row i is the displacement of one voxel along array axis i.
        ignored: see `find_surface_voxels`.

    Returns:
        Two tensors, or none if either mask has no surface.
    """
    axis_steps = axis_steps.to(first.device)
    first_points = find_surface_voxels(first, ignored).double() @ axis_steps
    second_points = find_surface_voxels(second, ignored).double() @ axis_steps
    if len(first_points) == 0 or len(second_points) == 0:
        return []
    compute_distances = compute_distances_by_tree if voxels.is_on_cpu(first) else compute_distances_by_chunks
    return [compute_distances(first_points, second_points), compute_distances(second_points, first_points)]
