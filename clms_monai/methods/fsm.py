"""Fourier Style Mining (Yang et al. 2022)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from clms_monai.losses.compact_dice import CompactDiceLoss
from clms_monai.losses.feature_relation import FeatureRelationLoss
from clms_monai.methods.base import Batch, Context, Losses, Requirements, Stage
from clms_monai.methods.fine_tuning import FineTuning
from clms_monai.methods.pseudo_labels import to_hard_masks
from clms_monai.methods.schedules import decay_polynomially
from clms_monai.networks.introspection import capture_activations, find_encoder_stages
from clms_monai.networks.norms import evaluation_mode, find_batch_norms
from clms_monai.transforms.augment import RandomGeometry
from clms_monai.transforms.class_maps import foreground_probabilities

_MATCHED_NORMS = slice(1, 24)
_CONTENT_STAGE_COUNT = 3
_IN_PLANE_DIMS = (2, 3)


@dataclass(kw_only=True, eq=False, repr=False)
class FSM(FineTuning):
    """Inverts the source model to give each target patch a source-like version, and trains on its pseudo-labels.

    Args:
        images: the maximum number of patches; each costs `inversion_steps` backward passes.
        band: half the side of the swapped low frequencies, as a fraction of the patch's side.
    """

    requirements = Requirements(normalisation="statistics")
    epochs: int = 150
    batch_size: int = 2
    lr: float = 1e-3
    weight_decay: float = 5e-4
    images: int | None = None
    inversion_steps: int = 100
    inversion_lr: float = 0.01
    band: float = 0.05
    compact: ClassVar = {"steps": 60, "images": 64, "inversion_steps": 12, "inversion_lr": 0.03, "lr": 1e-4}
    settings_3d: ClassVar = {"batch_size": 1}

    def stages(self, context: Context) -> list[Stage]:
        training_stages = super().stages(context)
        batch_count = math.ceil(len(self.originals) / self.batch_size)
        return [Stage("inversion", batch_count, self._invert_batch, only_prepares=True), *training_stages]

    def prepare(self) -> None:
        context = self.context
        rng = torch.Generator().manual_seed(0)
        sample_count = self.count_steps(context) * self.batch_size * context.world_size
        patch_count = min(self.images or sample_count, sample_count)
        indices = context.scans.shuffle_indices(rng)[:patch_count]
        self.originals = context.scans.get_patches(rng, indices)[0].half()
        self.source_like = nn.Buffer(torch.zeros_like(self.originals))
        mask_shape = (len(indices), context.spec.class_count, *context.scans.patch_size)
        self.masks = nn.Buffer(self.originals.new_zeros(mask_shape, dtype=torch.bool))
        self.encoder_stages = find_encoder_stages(self.segmenter, self.originals[:1].float())

    def _invert_batch(self, rng: torch.Generator, step: int) -> Batch:
        batch_slice = slice(step * self.batch_size, (step + 1) * self.batch_size)
        image = self.originals[batch_slice].float()
        with evaluation_mode(self.segmenter):
            style = self._match_source_statistics(image)
            with torch.no_grad():
                source_like = 2 * swap_amplitude((image + 1) / 2, style, self.band).clamp(0, 1) - 1
                self.source_like[batch_slice] = source_like
                self.masks[batch_slice] = to_hard_masks(foreground_probabilities(self.segmenter(source_like)))
        return {}

    def _match_source_statistics(self, image: Tensor) -> Tensor:
        """Return images in [0, 1] with the early features of `image`, optimised towards the stored statistics."""
        norms = find_batch_norms(self.segmenter)[_MATCHED_NORMS]
        stages = self.encoder_stages[:_CONTENT_STAGE_COUNT]
        with torch.no_grad(), capture_activations(outputs=stages, stop=True) as content:
            self.segmenter(image)
        estimate = ((image + 1) / 2).requires_grad_()
        optimizer = torch.optim.Adam([estimate], self.inversion_lr, betas=(0.5, 0.9))
        for _ in range(self.inversion_steps):
            with capture_activations(inputs=norms, outputs=stages, stop=True) as activations:
                self.segmenter(2 * estimate - 1)
            losses = [compute_statistics_distance(activations.inputs[norm], norm) for norm in norms]
            for stage in stages:
                difference = activations.outputs[stage] - content.outputs[stage]
                losses.append(0.5 * difference.square().flatten(1).mean(1))
            (estimate.grad,) = torch.autograd.grad(torch.stack(losses).sum(), estimate)
            optimizer.step()
        return estimate.detach().clamp(0, 1)

    def optimizer(self) -> Optimizer:
        return self.create_deeplab_sgd()

    def schedule(self, progress: float) -> float:
        return decay_polynomially(progress)

    def sample(self, rng: torch.Generator, step: int) -> Batch:
        indices = torch.randint(len(self.originals), (self.batch_size,), generator=rng)
        indices = indices.to(self.originals.device, non_blocking=True)
        pairs = torch.cat([self.originals[indices], self.source_like[indices]], dim=1).float()
        pairs, masks = self.mirror_randomly(rng, pairs, self.masks[indices].float())
        rotated_pairs, rotated_masks = RandomGeometry(flips=(), degrees=180)(rng, pairs, masks)
        return {
            "views": torch.cat([*pairs.chunk(2, dim=1), *rotated_pairs.chunk(2, dim=1)]),
            "masks": torch.cat([masks, masks, rotated_masks, rotated_masks]).round(),
        }

    def losses(self, batch: Batch) -> Losses:
        deepest_stage = self.encoder_stages[-1]
        with capture_activations(outputs=[deepest_stage]) as activations:
            logits = self.segmenter(batch["views"])
        distillation, contrast = FeatureRelationLoss()(*activations.outputs[deepest_stage].float().chunk(4))
        segmentation = 4 * CompactDiceLoss()(logits, batch["masks"])
        return {"segmentation": segmentation, "distillation": 0.1 * distillation, "contrast": 0.01 * contrast}


def compute_statistics_distance(features: Tensor, norm: nn.Module) -> Tensor:
    """Return, as (B,), the distance of each sample's channel means and variances from those that `norm` stores."""
    values = features.flatten(2)
    mean = values.mean(2)
    variance = (values - mean[..., None]).square().mean(2)
    mean_distance = (mean - norm.get_buffer("running_mean")).norm(dim=1)
    return mean_distance + (variance - norm.get_buffer("running_var")).norm(dim=1)


def swap_amplitude(image: Tensor, style: Tensor, band: float) -> Tensor:
    """Return `image` (B, C, *spatial) with the amplitudes of `style` at the lowest in-plane frequencies."""
    max_frequency = math.floor(band * min(image.shape[2:4]))
    low_rows, low_columns = (
        (torch.fft.fftfreq(length, device=image.device) * length).round().abs() <= max_frequency
        for length in image.shape[2:4]
    )
    is_low = low_rows[:, None] & low_columns
    if image.ndim == 5:
        is_low = is_low[..., None]
    spectrum = torch.fft.fft2(image, dim=_IN_PLANE_DIMS)
    amplitude = torch.where(is_low, torch.fft.fft2(style, dim=_IN_PLANE_DIMS).abs(), spectrum.abs())
    return torch.fft.ifft2(torch.polar(amplitude, spectrum.angle()), dim=_IN_PLANE_DIMS).real
