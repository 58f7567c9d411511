"""Training on labels: at the source site, or at the target site as the upper reference."""

from functools import partial

import torch
from torch import nn

from clms_monai.losses.consistency import ConsistencyLoss
from clms_monai.methods.base import Batch, Context, Losses, Method, OptimizerFactory, Requirements, Stage, Update
from clms_monai.methods.labelled_batches import concatenate_batches, get_labelled_batch
from clms_monai.methods.schedules import warm_up_then_decay
from clms_monai.models.model import SegmentationModel
from clms_monai.transforms.augment import RandomAppearance, RandomGeometry


class Supervised(Method):
    """Fits every weight to the scans' labels, with a learning rate that warms up and then decays to zero.

    The initial model's translator, if it has one, is dropped: the network learns the scans as they are.

    Args:
        chunk: the maximum number of patches in one pass.
        foreground_fraction: the probability that a patch is centred on a labelled structure. By default it is 0 in
            2D, and 0.5 in 3D, where a patch covers a small part of a scan.
        loss: called with logits, foreground masks, and a mask of the voxels that count if any label has ignored ones.
    """

    requirements = Requirements(labels="required")

    def __init__(
        self,
        *,
        steps: int | None = None,
        epochs: int = 50,
        batch_size: int = 8,
        chunk: int = 8,
        foreground_fraction: float | None = None,
        loss: nn.Module | None = None,
        optimizer: OptimizerFactory | None = None,
        geometry: RandomGeometry | None = None,
        appearance: RandomAppearance | None = None,
    ) -> None:
        super().__init__(steps=steps, epochs=epochs, batch_size=batch_size)
        self.chunk = chunk
        self.foreground_fraction = foreground_fraction
        self.loss = loss or ConsistencyLoss(batch=True, smooth=1.0)
        self.optimizer = optimizer or partial(torch.optim.AdamW, lr=5e-4, fused=True)
        self.geometry = geometry
        self.appearance = appearance

    def stages(self, context: Context) -> list[Stage]:
        self.segmenter = context.initial_model.replace(translator=None).requires_grad_(True).train()
        self._sampler = context.scans
        class_count = context.spec.class_count
        geometry = self.geometry or RandomGeometry(flips=context.spec.flip_axes, degrees=15, zoom=1.2, shift=0.08)
        self._get_batch = partial(get_labelled_batch, class_count=class_count, geometry=geometry)
        default_fraction = 0.5 if self._sampler.spatial_dims == 3 else 0.0
        self._foreground_fraction = default_fraction if self.foreground_fraction is None else self.foreground_fraction
        labels = self._sampler.labels
        self._foreground_slices = self._sampler.find_occupied_slices(labels) if self._foreground_fraction else []
        self._has_ignored_voxels = any(label.max() > class_count for label in labels)
        update = Update(self.optimizer(self.segmenter.parameters()), self._compute_losses, warm_up_then_decay)
        return [Stage("training", self.count_steps(context), self._sample_batch, [update], chunk=self.chunk)]

    def result(self) -> SegmentationModel:
        return self.segmenter

    def _sample_batch(self, rng: torch.Generator, step: int) -> Batch:
        batches = []
        foreground_count = 0
        if self._foreground_fraction:
            foreground_count = int((torch.rand(self.batch_size, generator=rng) < self._foreground_fraction).sum())
        if foreground_count:
            indices = self._sampler.sample_indices(rng, foreground_count, self._foreground_slices)
            batches.append(self._get_batch(rng, self._sampler, indices, centre_on_foreground=True))
        if foreground_count < self.batch_size:
            indices = self._sampler.sample_indices(rng, self.batch_size - foreground_count)
            batches.append(self._get_batch(rng, self._sampler, indices))
        batch = concatenate_batches(*batches)
        if self.appearance is not None:
            batch["image"] = self.appearance(rng, batch["image"])
        if not self._has_ignored_voxels:
            del batch["counted"]
        return batch

    def _compute_losses(self, batch: Batch) -> Losses:
        logits = self.segmenter(batch["image"])
        if "counted" in batch:
            return {"segmentation": self.loss(logits, batch["target"], batch["counted"])}
        return {"segmentation": self.loss(logits, batch["target"])}
