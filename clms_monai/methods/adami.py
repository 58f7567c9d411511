"""AdaMI (Bateson et al. 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F

from clms_monai.losses.class_ratio import ClassRatioLoss
from clms_monai.losses.entropy import EntropyLoss
from clms_monai.methods.base import Batch, Losses
from clms_monai.methods.priors import PriorTuning


@dataclass(kw_only=True, eq=False, repr=False)
class AdaMI(PriorTuning):
    """Minimises class-weighted entropy, while KL(predicted ‖ prior) constrains each slice's class proportions.

    Args:
        class_weights: of the entropy, background first. By default 0.1 for the background of a single class; among
            several classes 0.02, and the rest in inverse proportion to their sizes.
    """

    class_weights: Sequence[float] | None = None
    reverse: ClassVar[bool] = False
    compact: ClassVar = {"steps": 80, "batch_size": 8, "lr": 1e-5}

    def prepare(self) -> None:
        super().prepare()
        self.entropy_loss = EntropyLoss(weights=self.class_weights or self._compute_class_weights())
        self.ratio_loss = ClassRatioLoss(reverse=self.reverse)

    def _compute_class_weights(self) -> list[float]:
        fractions = torch.cat(self.priors).amax(0)
        inverse_fractions = torch.where(fractions > 0, 1 / fractions, 0)
        background_weight = 0.1 if len(fractions) == 1 else 0.02
        foreground_weights = (1 - background_weight) * F.normalize(inverse_fractions, p=1, dim=0)
        return [background_weight, *foreground_weights.tolist()]

    def losses(self, batch: Batch) -> Losses:
        logits = self.segmenter(batch["image"])
        return {
            "entropy": self.entropy_loss(logits),
            "class_ratio": self.weight * self.ratio_loss(logits, batch["prior"]),
        }
