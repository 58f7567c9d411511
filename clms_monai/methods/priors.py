"""Each slice's expected class proportions, for the methods of Bateson et al."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from clms_monai.data.scan import Scan
from clms_monai.errors import InputError
from clms_monai.methods.adabn import create_statistics_stage
from clms_monai.methods.base import Batch, Context, Requirements, Stage
from clms_monai.methods.fine_tuning import FineTuning
from clms_monai.networks.layers import SIZE_MULTIPLE
from clms_monai.redaction import get_logger

logger = get_logger(__name__)

_MAX_FOREGROUND_FRACTION = 0.95


@dataclass(kw_only=True, eq=False, repr=False)
class PriorTuning(FineTuning):
    """Fine-tuning on whole slices with their `prior` (B, K), and on labelled source slices if the method needs them."""

    requirements = Requirements(tags=True, spatial_dims=(2,))
    epochs: int = 150
    batch_size: int = 24
    lr: float = 1e-6
    weight_decay: float = 1e-3
    weight: float = 1.0

    def stages(self, context: Context) -> list[Stage]:
        stages = super().stages(context)
        if self.requirements.source:
            # Source and target batches pass separately, and leave running statistics that fit neither.
            stages.append(create_statistics_stage(self))
        return stages

    def prepare(self) -> None:
        # A prior and a tag apply to a whole slice, so the patch must cover it.
        scans = self.context.scans.scans
        side = min(self.context.inference_patch_size)
        longest_side = max(max(scan.slice_shape) for scan in scans)
        if longest_side > side:
            side = SIZE_MULTIPLE * math.ceil(longest_side / SIZE_MULTIPLE)
        self.sampler = self.context.scans.replace(patch_size=(side, side))
        self.priors = [compute_slice_priors(self.context, scan, side**2) for scan in scans]
        self.has_tags = all(scan.tags is not None for scan in scans)
        if not self.has_tags:
            logger.warning("There are no slice tags, so every slice is expected to show every class.")

    def sample(self, rng: torch.Generator, step: int) -> Batch:
        indices = self.sampler.sample_indices(rng, self.batch_size)
        (image,) = self.sampler.get_patches(rng, indices)
        priors = torch.stack([self.priors[index.scan_index][index.slice_index] for index in indices])
        batch = {"image": image, "prior": priors.to(image.device, non_blocking=True)}
        if self.requirements.source:
            batch |= self.sample_source_batch(rng)
        return batch


def compute_slice_priors(context: Context, scan: Scan, pixel_count: int) -> Tensor:
    """Return the expected fraction of `pixel_count` pixels that each class covers in each slice, (slices, K).

    The user's sizes are preferred, then the published ones, then those measured at the source site.
    """
    statistics = context.spec.source_statistics
    has_published_sizes = bool(statistics.prior_areas or statistics.prior_fractions)
    areas = context.priors or (statistics.prior_areas if has_published_sizes else statistics.areas)
    slice_fractions = statistics.prior_fractions or statistics.fractions
    if context.priors and not scan.pixel_area:
        raise InputError(f"case {scan.case}: has no pixel size, so priors in mm² cannot apply to it.")
    if areas and scan.pixel_area:
        fractions = torch.tensor(areas) / scan.pixel_area / pixel_count
    elif slice_fractions:
        fractions = torch.tensor(slice_fractions) * math.prod(scan.slice_shape) / pixel_count
    else:
        raise InputError("This method needs class sizes, and the model stores no source statistics. Set priors.")
    if fractions.sum() > _MAX_FOREGROUND_FRACTION:
        raise InputError(
            f"case {scan.case}: the size priors cover {fractions.sum():.0%} of a slice, and the limit is "
            f"{_MAX_FOREGROUND_FRACTION:.0%}. Check priors and the case's voxel size."
        )
    return fractions.expand(scan.slice_count, -1) if scan.tags is None else fractions * scan.tags
