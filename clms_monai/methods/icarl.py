"""iCaRL (Rebuffi et al. 2017), with sites instead of classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.data.sampler import PatchSampler, SliceIndex
from clms_monai.io.label_maps import IGNORE_LABEL
from clms_monai.losses.consistency import ConsistencyLoss
from clms_monai.losses.distillation import DistillationLoss
from clms_monai.methods.base import Batch, Losses, Requirements
from clms_monai.methods.fine_tuning import FineTuning
from clms_monai.methods.labelled_batches import concatenate_batches
from clms_monai.methods.teachers import Teacher
from clms_monai.networks.introspection import capture_activations, find_encoder_stages


@dataclass(kw_only=True, eq=False, repr=False)
class ICaRL(FineTuning):
    """Fits the target's labels and exemplars of the source, on which it also preserves the old model's output.

    Args:
        memory: the fraction of the source's patches that become exemplars. The model directory does not store them.
        most: the maximum number of exemplars.
    """

    requirements = Requirements(labels="required", source=True)
    memory: float = 0.1
    most: int = 2000
    distillation: float = 1.0
    compact: ClassVar = {"steps": 100, "lr": 1e-4}

    @torch.no_grad()
    def prepare(self) -> None:
        source = self.context.source
        assert source is not None
        self.teacher = Teacher(self.segmenter)
        rng = torch.Generator().manual_seed(0)
        deepest_stage = find_encoder_stages(self.teacher, source.draw(rng, 1)[0])[-1]
        # Herding over all slices at once would return mostly empty ones.
        foreground_masks = [(label > 0) & (label != IGNORE_LABEL) for label in source.labels]
        foreground_slices = source.find_occupied_slices(foreground_masks)
        background_slices = sorted(set(source.indices) - set(foreground_slices))
        exemplar_fraction = min(self.memory, self.most / len(source))
        self.exemplars: list[SliceIndex] = []
        for slices in filter(None, (foreground_slices, background_slices)):
            indices = slices[:: source.slices_per_patch]
            features = self._compute_features(rng, source, indices, deepest_stage)
            rows = select_by_herding(features, math.ceil(exemplar_fraction * len(indices)))
            self.exemplars += [indices[row] for row in rows]

    def _compute_features(
        self, rng: torch.Generator, sampler: PatchSampler, indices: Sequence[SliceIndex], layer: nn.Module
    ) -> Tensor:
        """Return the normalised mean output of `layer` for the patch at each of `indices`, (N, C)."""
        features = []
        for batch_indices in batched(indices, self.batch_size, strict=False):
            with capture_activations(outputs=[layer], stop=True) as activations:
                self.teacher(sampler.get_patches(rng, batch_indices)[0])
            features.append(F.normalize(activations.outputs[layer].flatten(2).mean(2)))
        return torch.cat(features)

    def sample(self, rng: torch.Generator, step: int) -> Batch:
        target_batch = self.sample_labelled(rng, self.context.scans)
        return concatenate_batches(target_batch, self.sample_labelled(rng, self.context.source, self.exemplars))

    def losses(self, batch: Batch) -> Losses:
        logits = self.segmenter(batch["image"])
        exemplar_rows = slice(self.batch_size, None)
        teacher_logits = self.teacher(batch["image"][exemplar_rows])
        distillation = DistillationLoss(temperature=1)(logits[exemplar_rows], teacher_logits)
        segmentation = ConsistencyLoss(batch=True, smooth=1.0)(logits, batch["target"], batch["counted"])
        return {"segmentation": segmentation, "distillation": self.distillation * distillation}


def select_by_herding(features: Tensor, count: int) -> list[int]:
    """Return the indices of `count` rows of `features` (N, C) whose running mean stays nearest to the mean of all."""
    mean = features.mean(0)
    direction = mean
    selected: list[int] = []
    for _ in range(min(count, len(features))):
        scores = features @ direction
        scores[selected] = -math.inf
        selected.append(int(scores.argmax()))
        direction = direction + mean - features[selected[-1]]
    return selected
