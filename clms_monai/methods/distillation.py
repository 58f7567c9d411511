"""Distilling a model's translator into its network, so that the result is plain weights."""

import copy
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clms_monai.data.sampler import PatchSampler, SliceIndex
from clms_monai.methods.base import Batch, Context, Losses, Method, OptimizerFactory, Stage, Update
from clms_monai.methods.clms_plus import compute_default_chunk
from clms_monai.methods.schedules import warm_up_then_decay
from clms_monai.methods.teachers import Teacher
from clms_monai.models.model import SegmentationModel
from clms_monai.networks.norms import find_batch_norms, match_batch_norm
from clms_monai.transforms.augment import RandomGeometry

_FOREGROUND_SAMPLE_FRACTION = 0.67
_LEARNING_RATE = 2e-4
_CROSS_ENTROPY_WEIGHT = 10.0
_MIN_LOGIT_VARIANCE = 1.0
_MAX_STATISTICS_BATCHES = 16


class _Foreground(NamedTuple):
    """Where the teacher finds any class in the scans of `sampler`.

    Attributes:
        masks: one (1, rows, columns, slices) for each scan.
        slices: the slices in which a mask is not empty.
    """

    sampler: PatchSampler
    masks: list[Tensor]
    slices: list[SliceIndex]


class TranslatorDistillation(Method):
    """Trains the initial model's network to give, without its translator, the logits that it gives with it.

    Every output channel is a target in every voxel, so overlapping regions stay as the teacher has them.

    Args:
        chunk: the maximum number of patches in one pass. By default all, but on a CPU about a million voxels.
    """

    def __init__(
        self, *, steps: int, batch_size: int, chunk: int | None = None, optimizer: OptimizerFactory | None = None
    ) -> None:
        super().__init__(steps=steps, batch_size=batch_size)
        self.chunk = chunk
        self.optimizer = optimizer or partial(torch.optim.AdamW, lr=_LEARNING_RATE, fused=True)

    def stages(self, context: Context) -> list[Stage]:
        self.context = context
        self.teacher = Teacher(context.initial_model)
        # In evaluation mode, the student differs from the teacher only by the translator.
        self.student = copy.deepcopy(context.initial_model.replace(translator=None)).requires_grad_(True).eval()
        self.geometry = RandomGeometry(flips=context.spec.flip_axes, degrees=15, zoom=1.2, shift=0.08)
        update = Update(self.optimizer(self.student.parameters()), self._compute_losses, warm_up_then_decay)
        chunk = self.chunk or compute_default_chunk(context.scans, self.batch_size)
        steps = self.count_steps(context)
        return [Stage("distillation", steps, self._sample_batch, [update], chunk=chunk, before=self._match_statistics)]

    def result(self) -> SegmentationModel:
        return self.student

    def _match_statistics(self, rng: torch.Generator, step: int) -> None:
        """The student's batch-norm statistics describe translated scans, which it no longer sees."""
        if step == 0 and find_batch_norms(self.student):
            batches = islice(self.context.scans.iterate_epoch(rng, self.batch_size), _MAX_STATISTICS_BATCHES)
            match_batch_norm(self.student, self.teacher.model, list(batches))

    @cached_property
    def _foreground(self) -> _Foreground:
        """Computed on first use, so that a resumed run uses the teacher in its checkpoint."""
        context = self.context
        patch_count = self.count_steps(context) * self.batch_size * context.world_size
        rng = torch.Generator().manual_seed(0)
        scan_indices = context.scans.select_scans(rng, patch_count * context.scans.slices_per_patch)
        sampler = context.scans.replace(scans=[context.scans.scans[index] for index in scan_indices])
        masks = []
        for scan in sampler.scans:
            probabilities = self.teacher.model.infer(scan.image, average_flips=False).probabilities
            masks.append(context.cache.store_tensor(probabilities.sum(0, keepdim=True) > 0.5))
        return _Foreground(sampler, masks, sampler.find_occupied_slices(masks))

    def _sample_batch(self, rng: torch.Generator, step: int) -> Batch:
        sampler, masks, foreground_slices = self._foreground
        patches = []
        for value in torch.rand(self.batch_size, generator=rng):
            if value < _FOREGROUND_SAMPLE_FRACTION:
                patches += sampler.get_patches(rng, sampler.sample_indices(rng, 1, foreground_slices), focus=masks)
            else:
                patches += sampler.draw(rng, 1)
        (image,) = self.geometry(rng, torch.cat(patches))
        return {"image": image}

    def _compute_losses(self, batch: Batch) -> Losses:
        """The logit term gives a gradient in every voxel, and the cross-entropy emphasises the class boundaries."""
        with torch.no_grad():
            target = self.teacher.model.compute_network_logits(batch["image"]).float()
        logits = self.student.compute_network_logits(batch["image"]).float()
        variance = target.flatten(2).var(2).mean().clamp(min=_MIN_LOGIT_VARIANCE)
        if self.context.spec.activation == "softmax":
            cross_entropy = F.cross_entropy(logits, target.softmax(1))
        else:
            cross_entropy = F.binary_cross_entropy_with_logits(logits, target.sigmoid())
        return {"logits": F.mse_loss(logits, target) / variance, "cross_entropy": _CROSS_ENTROPY_WEIGHT * cross_entropy}
