"""Batches of labelled patches."""

from collections.abc import Sequence

import torch

from clms_monai.data.sampler import PatchSampler, SliceIndex
from clms_monai.io.label_maps import IGNORE_LABEL
from clms_monai.methods.base import Batch
from clms_monai.transforms.augment import RandomGeometry
from clms_monai.transforms.class_maps import to_foreground_masks


def get_labelled_batch(
    rng: torch.Generator,
    sampler: PatchSampler,
    indices: Sequence[SliceIndex],
    *,
    class_count: int,
    geometry: RandomGeometry,
    centre_on_foreground: bool = False,
) -> Batch:
    """Return the patches at `indices`, transformed by `geometry`.

    Returns:
        `image` (B, C, *patch_size); `target`, the foreground masks (B, K, *patch_size); and `counted`
        (B, 1, *patch_size), which is False where the label is `IGNORE_LABEL`.
    """
    focus = sampler.labels if centre_on_foreground else None
    image, label = sampler.get_patches(rng, indices, sampler.labels, focus=focus)
    masks = to_foreground_masks(label[:, 0], class_count, dim=1).float()
    image, target, ignored = geometry(rng, image, masks, (label == IGNORE_LABEL).float())
    return {"image": image, "target": target, "counted": ignored == 0}


def concatenate_batches(*batches: Batch) -> Batch:
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
