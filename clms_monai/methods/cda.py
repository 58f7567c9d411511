"""Constrained domain adaptation (Bateson et al. 2021)."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from clms_monai.losses.size_bounds import SizeBoundsLoss
from clms_monai.methods.base import Batch, Losses, Requirements
from clms_monai.methods.fine_tuning import compute_source_loss
from clms_monai.methods.priors import PriorTuning
from clms_monai.methods.schedules import decay_polynomially


@dataclass(kw_only=True, eq=False, repr=False)
class CDA(PriorTuning):
    """Cross-entropy on the source's labels, and a penalty on target slices whose sizes exceed the prior's `margin`."""

    requirements = Requirements(source=True, tags=True, spatial_dims=(2,))
    epochs: int = 200
    batch_size: int = 1
    lr: float = 5e-4
    weight_decay: float = 0.0
    weight: float = 2.5
    margin: float = 0.1
    compact: ClassVar = {"steps": 60, "batch_size": 6, "lr": 5e-6}

    def schedule(self, progress: float) -> float:
        return decay_polynomially(progress)

    def losses(self, batch: Batch) -> Losses:
        source_loss = compute_source_loss(self.segmenter(batch["source_image"]), batch)
        prior = batch["prior"]
        # Without tags any slice may be empty.
        lower = (1 - self.margin) * prior if self.has_tags else torch.zeros_like(prior)
        size_loss = SizeBoundsLoss()(self.segmenter(batch["image"]), lower, (1 + self.margin) * prior)
        return {"source": source_loss, "size": self.weight * size_loss}
