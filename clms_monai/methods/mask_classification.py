"""Training a classifier on the masks of a fixed segmentation model."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.methods.base import Batch, Context, Losses, Method, Stage, Update
from clms_monai.methods.schedules import warm_up_then_decay
from clms_monai.transforms.augment import RandomGeometry


class MaskClassification(Method):
    """Trains `classifier` on scans that are masks with the values -1 and 1. Both diagnoses are sampled equally often.

    Args:
        diagnoses: one for each scan.
    """

    def __init__(
        self, classifier: nn.Module, diagnoses: Sequence[bool], *, steps: int, batch_size: int, lr: float
    ) -> None:
        super().__init__(steps=steps, batch_size=batch_size)
        self.classifier = classifier
        self.diagnoses = diagnoses
        self.lr = lr

    def stages(self, context: Context) -> list[Stage]:
        sampler = context.scans
        indices_by_diagnosis = [
            [index for index in sampler.indices if self.diagnoses[index.scan_index] == diagnosis]
            for diagnosis in (False, True)
        ]
        # There is no zoom, because the width of a vessel is a sign of the disease.
        geometry = RandomGeometry(flips=context.spec.flip_axes, degrees=180)

        def sample(rng: torch.Generator, step: int) -> Batch:
            target = (torch.arange(self.batch_size) + step) % 2
            indices = [sampler.sample_indices(rng, 1, indices_by_diagnosis[value])[0] for value in target.tolist()]
            (masks,) = sampler.get_patches(rng, indices)
            (masks,) = geometry(rng, masks)
            return {"masks": (masks > 0).float(), "target": target.to(masks, non_blocking=True)}

        optimizer = torch.optim.AdamW(self.classifier.train().parameters(), self.lr, fused=True)
        update = Update(optimizer, self._compute_losses, warm_up_then_decay)
        return [Stage("classifier", self.count_steps(context), sample, [update])]

    def _compute_losses(self, batch: Batch) -> Losses:
        return {"classification": F.binary_cross_entropy_with_logits(self.classifier(batch["masks"]), batch["target"])}


@torch.no_grad()
def classify_masks(classifier: nn.Module, masks: Tensor) -> float:
    """Return the probability of the diagnosis for the boolean `masks` (K, rows, columns, 1) of one 2D image."""
    device = next(classifier.parameters()).device
    logits = classifier.eval()(masks.movedim(-1, 0).to(device).float())
    return float(logits.double().sigmoid().mean())
