"""Learning without Forgetting (Li and Hoiem 2018), for segmentation."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from clms_monai.losses.consistency import ConsistencyLoss
from clms_monai.losses.distillation import DistillationLoss
from clms_monai.methods.base import Batch, Losses, Requirements
from clms_monai.methods.fine_tuning import FineTuning
from clms_monai.methods.teachers import Teacher


@dataclass(kw_only=True, eq=False, repr=False)
class LwF(FineTuning):
    """Fits the target's labels, with weight `alpha`, while matching the old model's softened output on its images."""

    requirements = Requirements(labels="required")
    alpha: float = 0.5
    temperature: float = 2.0
    compact: ClassVar = {"steps": 150, "lr": 1e-5}

    def prepare(self) -> None:
        self.teacher = Teacher(self.segmenter)

    def set_mode(self, network: nn.Module) -> None:
        """Keep the source's batch-norm statistics, because no loss could undo their drift."""

    def sample(self, rng: torch.Generator, step: int) -> Batch:
        return self.sample_labelled(rng, self.context.scans)

    def losses(self, batch: Batch) -> Losses:
        logits = self.segmenter(batch["image"])
        supervised = ConsistencyLoss(batch=True, smooth=1.0)(logits, batch["target"], batch["counted"])
        distillation = DistillationLoss(temperature=self.temperature)(logits, self.teacher(batch["image"]))
        return {"segmentation": self.alpha * supervised, "distillation": (1 - self.alpha) * distillation}
