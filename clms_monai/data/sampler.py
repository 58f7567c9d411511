"""Random batches of 2D or 3D patches."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clms_monai.data.scan import Scan
from clms_monai.io.label_maps import IGNORE_LABEL

PAD_VALUE = -1.0


class SliceIndex(NamedTuple):
    """The slice that a 2D patch is cropped from, or on which a 3D patch is centred."""

    scan_index: int
    slice_index: int


def crop_patch(tensors: Sequence[Tensor], origin: Sequence[int], patch_size: Sequence[int]) -> list[Tensor]:
    """Crop the same patch from an image (C, *spatial) and its maps (K, *spatial).

    Where the patch extends beyond them, the image is padded with `PAD_VALUE` and the maps with 0.
    """
    image, *maps = tensors
    padding: list[int] = []
    for length, start, size in zip(image.shape[1:], origin, patch_size, strict=True):
        padding = [-start, start + size - length, *padding]  # negative padding crops
    return [F.pad(image, padding, value=PAD_VALUE), *(F.pad(scan_map, padding) for scan_map in maps)]


def sample_origin(rng: torch.Generator, shape: Sequence[int], patch_size: Sequence[int]) -> list[int]:
    """Return a random first voxel for a patch inside `shape`. Along axes shorter than the patch, it is centred."""
    origin: list[int] = []
    for length, size in zip(reversed(shape), reversed(patch_size), strict=True):
        if length > size:
            origin.insert(0, int(torch.randint(length - size + 1, (), generator=rng)))
        else:
            origin.insert(0, _compute_centred_origin(0, length, size))
    return origin


def crop_random_patches(rng: torch.Generator, patch_size: Sequence[int], *batches: Tensor) -> list[Tensor]:
    """Crop one random patch from each sample of a batch of images (B, C, *spatial), and of the batches of its maps."""
    patches = []
    for tensors in zip(*batches, strict=True):
        origin = sample_origin(rng, tensors[0].shape[1:], patch_size)
        patches.append(crop_patch(tensors, origin, patch_size))
    return [torch.stack(samples) for samples in zip(*patches, strict=True)]


def _compute_centred_origin(centre: int, length: int, size: int) -> int:
    """Return the start of the interval of `size` that is nearest to `centre` and covers most of [0, `length`)."""
    if length <= size:
        return -((size - length) // 2)
    return min(max(0, centre - size // 2), length - size)


def _get_foreground_mask(scan_map: Tensor) -> Tensor:
    return (scan_map != 0) & (scan_map != IGNORE_LABEL)


class PatchSampler:
    """Draws float32 batches (B, C, *patch_size) from scans. A batch is determined by the generator that draws it.

    Args:
        patch_size: (rows, columns) for a 2D network, or (rows, columns, slices) for a 3D network.
        device: where batches are returned.

    Attributes:
        indices: every slice of every scan.
    """

    def __init__(self, scans: Sequence[Scan], *, patch_size: Sequence[int], device: torch.device) -> None:
        self.scans = list(scans)
        self.patch_size = tuple(patch_size)
        self.device = device
        self.indices = [
            SliceIndex(scan_index, slice_index)
            for scan_index, scan in enumerate(scans)
            for slice_index in range(scan.slice_count)
        ]

    def __len__(self) -> int:
        """Return the number of patches in one epoch."""
        return math.ceil(len(self.indices) / self.slices_per_patch)

    @property
    def spatial_dims(self) -> int:
        return len(self.patch_size)

    @property
    def slices_per_patch(self) -> int:
        return math.prod(self.patch_size[2:])

    @property
    def has_volumes(self) -> bool:
        """Whether any scan has more than one slice."""
        return len(self.indices) > len(self.scans)

    @property
    def labels(self) -> list[Tensor]:
        """The label maps (1, rows, columns, slices) of the scans that have one."""
        return [scan.label for scan in self.scans if scan.label is not None]

    def replace(self, *, scans: Sequence[Scan] | None = None, patch_size: Sequence[int] | None = None) -> PatchSampler:
        """Return a sampler on the same device with other `scans` or another `patch_size`."""
        scans = self.scans if scans is None else scans
        return PatchSampler(scans, patch_size=patch_size or self.patch_size, device=self.device)

    def count_windows(self, scan: Scan) -> float:
        """Return the size of `scan` in windows. A window is one slice of one patch."""
        return scan.slice_count * max(1, math.prod(scan.slice_shape) / math.prod(self.patch_size[:2]))

    def fits_in_plane(self, scan_index: int) -> bool:
        """Return whether a patch covers the scan's slices entirely, so that its position is not random."""
        slice_shape = self.scans[scan_index].slice_shape
        return all(length <= size for length, size in zip(slice_shape, self.patch_size[:2], strict=True))

    def select_scans(self, rng: torch.Generator, window_count: float, *, labelled_first: bool = False) -> list[int]:
        """Return the sorted indices of random scans that together hold about `window_count` windows."""
        order = torch.randperm(len(self.scans), generator=rng).tolist()
        if labelled_first:
            order.sort(key=lambda scan_index: self.scans[scan_index].label is None)
        selected = []
        for scan_index in order:
            if window_count <= 0:
                break
            selected.append(scan_index)
            window_count -= self.count_windows(self.scans[scan_index])
        return sorted(selected)

    def find_occupied_slices(self, maps: Sequence[Tensor]) -> list[SliceIndex]:
        """Return the slices with a foreground voxel, which is one that is neither 0 nor `IGNORE_LABEL`.

        Args:
            maps: one tensor (K, rows, columns, slices) for each scan.
        """
        return [
            SliceIndex(scan_index, slice_index)
            for scan_index, scan_map in enumerate(maps)
            for slice_index in _get_foreground_mask(scan_map).any(dim=(0, 1, 2)).nonzero().flatten().tolist()
        ]

    def sample_indices(
        self, rng: torch.Generator, count: int, candidates: Sequence[SliceIndex] | None = None
    ) -> list[SliceIndex]:
        """Draw `count` of `candidates` with replacement; if there are none, of all slices."""
        candidates = candidates or self.indices
        return [candidates[index] for index in torch.randint(len(candidates), (count,), generator=rng).tolist()]

    def shuffle_indices(self, rng: torch.Generator) -> list[SliceIndex]:
        """Draw the indices of one epoch, without replacement."""
        order = torch.randperm(len(self.indices), generator=rng)[: len(self)]
        return [self.indices[index] for index in order.tolist()]

    def iterate_epoch(self, rng: torch.Generator, batch_size: int) -> Iterator[Tensor]:
        """Yield the images of one epoch, in batches of about `batch_size`."""
        indices = self.shuffle_indices(rng)
        batch_count = max(1, len(indices) // batch_size)
        for batch_index in range(batch_count):
            yield self.get_patches(rng, indices[batch_index::batch_count])[0]

    def draw(self, rng: torch.Generator, count: int, *maps: Sequence[Tensor]) -> list[Tensor]:
        """Return `get_patches` at `count` random indices."""
        return self.get_patches(rng, self.sample_indices(rng, count), *maps)

    def get_patches(
        self,
        rng: torch.Generator,
        indices: Sequence[SliceIndex],
        *maps: Sequence[Tensor],
        focus: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """Crop one patch at each of `indices`, at a random position within the slice.

        Args:
            maps: each holds one tensor (K, rows, columns, slices) for each scan.
            focus: one tensor for each scan, as in `maps`. A patch is centred on a random foreground voxel of its
                slice, if there is one.

        Returns:
            The images (B, C, *patch_size), followed by a batch (B, K, *patch_size) for each of `maps`.
        """
        patches = []
        for index in indices:
            scan = self.scans[index.scan_index]
            tensors = [scan.image, *(scan_map[index.scan_index] for scan_map in maps)]
            origin = self._sample_in_plane_origin(rng, index, focus)
            if self.spatial_dims == 2:
                tensors = [tensor[..., index.slice_index] for tensor in tensors]
            else:
                origin.append(_compute_centred_origin(index.slice_index, scan.slice_count, self.slices_per_patch))
            patches.append(crop_patch(tensors, origin, self.patch_size))
        batches = (torch.stack(samples) for samples in zip(*patches, strict=True))
        return [batch.to(self.device, non_blocking=True).float() for batch in batches]

    def _sample_in_plane_origin(
        self, rng: torch.Generator, index: SliceIndex, focus: Sequence[Tensor] | None
    ) -> list[int]:
        slice_shape = self.scans[index.scan_index].slice_shape
        if focus is not None:
            voxels = _get_foreground_mask(focus[index.scan_index][..., index.slice_index]).any(0).nonzero()
            if len(voxels):
                centre = voxels[torch.randint(len(voxels), (), generator=rng)].tolist()
                return list(map(_compute_centred_origin, centre, slice_shape, self.patch_size[:2], strict=True))
        return sample_origin(rng, slice_shape, self.patch_size[:2])
