"""AdaBN (Li et al. 2016)."""

import math
from dataclasses import dataclass
from itertools import islice

import torch

from clms_monai.methods.base import Batch, Context, Requirements, Stage
from clms_monai.methods.fine_tuning import FineTuning
from clms_monai.networks.norms import reestimate_batch_norm

_MIN_BATCH_SLICES = 4


@dataclass(kw_only=True, eq=False, repr=False)
class AdaBN(FineTuning):
    """Replaces batch-norm statistics by the target's, pooled over one shuffled epoch. Nothing is trained.

    Args:
        steps: the maximum number of batches.
        blend: the fraction of the way from the source's statistics to the target's.
    """

    requirements = Requirements(normalisation="statistics")
    epochs: int = 1
    batch_size: int = 16
    blend: float = 1.0

    def stages(self, context: Context) -> list[Stage]:
        self.context = context
        self.segmenter = context.initial_model
        return [create_statistics_stage(self, self.blend)]


def create_statistics_stage(method: FineTuning, blend: float = 1.0) -> Stage:
    """Return a stage that estimates the batch-norm statistics of the method's model on the target scans."""

    def estimate_statistics(rng: torch.Generator, step: int) -> Batch:
        sampler = method.context.scans
        batch_size = max(method.batch_size, math.ceil(_MIN_BATCH_SLICES / sampler.slices_per_patch))
        batches = islice(sampler.iterate_epoch(rng, batch_size), method.steps)
        reestimate_batch_norm(method.segmenter, batches, blend=blend)
        return {}

    return Stage("statistics", 1, estimate_statistics)
