"""Test-time adaptable networks (Karani et al. 2021)."""

import copy
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from clms_monai.errors import NotApplicableError
from clms_monai.losses.dice import compute_dice
from clms_monai.methods.base import Batch, Context, Losses, Requirements, Stage, Update
from clms_monai.methods.fine_tuning import FineTuning
from clms_monai.methods.teachers import copy_frozen
from clms_monai.methods.tta_parts import ShapeParts
from clms_monai.models.model import SegmentationModel
from clms_monai.transforms.class_maps import foreground_probabilities


@dataclass(kw_only=True, eq=False, repr=False)
class TTA(FineTuning):
    """Fits the normaliser to one volume, until the frozen network's masks are ones that the denoiser leaves unchanged.

    The normaliser that agrees best with its own target is kept, which needs no label.

    Args:
        batch_size: the maximum number of slices in one pass.
        slices: the number of evenly spaced slices in one update. None is all.
        refresh: the number of steps after which the target is computed again.
        ratio, floor: the denoised mask is the target if the mask's Dice with it exceeds `ratio` times its Dice with
            the atlas, and that exceeds `floor`. Otherwise the atlas is the target.
    """

    requirements = Requirements(parts=True, per_scan=True, spatial_dims=(2,))
    steps: int | None = 100
    batch_size: int = 16
    lr: float = 1e-3
    slices: int | None = None
    refresh: int = 25
    ratio: float = 1.0
    floor: float = 0.25
    compact: ClassVar = {"steps": 10, "refresh": 5, "slices": 8, "lr": 1e-3}

    def stages(self, context: Context) -> list[Stage]:
        assert isinstance(context.parts, ShapeParts)
        (self.scan,) = context.scans.scans
        if self.scan.slice_count == 1:
            raise NotApplicableError(f"TTA's shape prior is for volumes, and case {self.scan.case} is a 2D image.")
        self.context = context
        self.parts = context.parts.eval()
        model = context.initial_model.eval().requires_grad_(False)
        self.segmenter = model.replace(translator=copy.deepcopy(self.parts.normaliser).requires_grad_(True))
        self.best_model = model.replace(translator=copy_frozen(self.parts.normaliser))
        self.best_dice = -1.0
        update = Update(self.optimizer(), self.losses)
        return [Stage("tta", self.count_steps(context), self.sample, [update], self.after, chunk=self.batch_size)]

    def result(self) -> SegmentationModel:
        return self.best_model

    def sample(self, rng: torch.Generator, step: int) -> Batch:
        if step == 0:
            self._refresh_target()
        sampler = self.context.scans
        stride = math.ceil(self.scan.slice_count / (self.slices or self.scan.slice_count))
        image, target = sampler.get_patches(rng, sampler.indices[step % stride :: stride], [self.target])
        return {"image": image, "target": target}

    def losses(self, batch: Batch) -> Losses:
        probabilities = foreground_probabilities(self.segmenter(batch["image"]))
        return {"dice": 1 - _compute_mean_dice(probabilities, batch["target"])}

    def after(self, rng: torch.Generator, step: int) -> None:
        if (step + 1) % self.refresh == 0 or step + 1 == self.count_steps(self.context):
            self._refresh_target()

    @torch.no_grad()
    def _refresh_target(self) -> None:
        probabilities = self.segmenter.infer(self.scan.image, average_flips=False).probabilities
        masks = self.parts.resample_to_grid(probabilities)
        target = foreground_probabilities(self.parts.denoiser(masks))
        atlas_dice = _compute_mean_dice(masks, self.parts.atlas)
        denoiser_is_reliable = _compute_mean_dice(masks, target) > self.ratio * atlas_dice and atlas_dice > self.floor
        if self.parts.atlas.any() and not denoiser_is_reliable:
            target = self.parts.atlas
        dice = float(_compute_mean_dice(masks, target))
        if dice > self.best_dice:
            self.best_dice = dice
            self.best_model.load_state_dict(self.segmenter.state_dict())
        self.target = self.parts.resample_from_grid(target, probabilities.shape[1:]).cpu()


def _compute_mean_dice(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean over classes of the soft Dice of two batches (B, K, *spatial)."""
    return compute_dice(first, second, dims=(0, *range(2, first.ndim)), empty_value=0.0).mean()
