"""Curriculum adaptation (Zhang et al. 2019), as Bateson et al. use it."""

from typing import ClassVar

from clms_monai.losses.class_ratio import ClassRatioLoss
from clms_monai.methods.base import Batch, Losses, Requirements
from clms_monai.methods.fine_tuning import compute_source_loss
from clms_monai.methods.priors import PriorTuning


class AdaSource(PriorTuning):
    """Cross-entropy on the source's labels, and KL(prior ‖ predicted) on the target's class proportions."""

    requirements = Requirements(source=True, tags=True, spatial_dims=(2,))
    compact: ClassVar = {"steps": 60, "batch_size": 6, "lr": 1e-4}

    def losses(self, batch: Batch) -> Losses:
        source_loss = compute_source_loss(self.segmenter(batch["source_image"]), batch)
        ratio_loss = ClassRatioLoss(reverse=True)(self.segmenter(batch["image"]), batch["prior"])
        return {"source": source_loss, "class_ratio": self.weight * ratio_loss}
