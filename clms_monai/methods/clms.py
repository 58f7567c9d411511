"""CLMS as published (Li et al. 2024)."""

import copy
import math
from collections.abc import Hashable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.data.sampler import PatchSampler, crop_random_patches
from clms_monai.errors import create_unknown_name_error
from clms_monai.losses.consistency import ConsistencyLoss
from clms_monai.losses.style import StyleAlignmentLoss
from clms_monai.losses.total_variation import SignAwareTotalVariation
from clms_monai.methods.base import Batch, Context, Losses, Method, OptimizerFactory, Requirements, Stage, Update
from clms_monai.methods.source_labels import SourceLabels
from clms_monai.models.model import SegmentationModel
from clms_monai.networks.generator import Generator
from clms_monai.networks.introspection import find_convolutions
from clms_monai.redaction import get_logger
from clms_monai.runtime.devices import move_to_device
from clms_monai.transforms.augment import RandomAppearance, RandomGeometry

logger = get_logger(__name__)

_CPU_VOXELS_PER_PASS = 384**2
_GENERATOR_WIDTHS_3D = (16, 32, 64, 64)
_DEFAULT_WEIGHTS = {
    "patch_reconstruction": 10.0,
    "patch_identity": 5.0,
    "style": 1.0,
    "reconstruction": 1.0,
    "total_variation": 1.0,
    "consistency": 1.0,
    "replay": 0.1,
}
# The batch keys of the images that the clone is trained on, and the loss term of each.
_CLONE_TERMS = {"whole": "consistency", "auxiliary": "replay"}
# The paper's seven ablations, and the terms that each removes.
ABLATIONS: dict[str, tuple[str, ...]] = {
    "no_patches": ("patch_reconstruction", "patch_identity"),
    "no_reconstruction": ("consistency",),
    "no_auxiliary": ("replay",),
    "no_style": ("style",),
    "no_continual": ("consistency", "replay"),
    "clone_on_canonical": (),
    "style_on_reconstruction": (),
}


class CLMS(Method):
    """Learns to translate target images to a canonical, source-like appearance, while it trains a clone of the model.

    Each step makes three updates, each with its own optimiser: the generators on crops, the generators on whole
    patches, and the generators and the clone together. In 2D, the defaults are the published ones.

    Args:
        patch_size: the in-plane side of the first update's crops.
        to_canonical: maps a target image to a canonical image. By default, a `Generator` that suits the model.
        to_target: maps a canonical image to a reconstruction of the target image.
        weights: replacements for the weights of the loss terms.
        ablation: one of `ABLATIONS`.
        chunk: the maximum number of images in one pass of the third update. At 1, a target image and an auxiliary one
            also pass separately.
    """

    requirements = Requirements(auxiliary=True, normalisation="statistics")

    def __init__(
        self,
        *,
        steps: int | None = None,
        epochs: int = 50,
        batch_size: int = 4,
        patch_size: int = 128,
        to_canonical: nn.Module | None = None,
        to_target: nn.Module | None = None,
        style: StyleAlignmentLoss | None = None,
        total_variation: nn.Module | None = None,
        consistency: nn.Module | None = None,
        weights: Mapping[str, float] | None = None,
        optimizer: OptimizerFactory | None = None,
        geometry: RandomGeometry | None = None,
        ablation: str | None = None,
        chunk: int | None = None,
    ) -> None:
        super().__init__(steps=steps, epochs=epochs, batch_size=batch_size)
        self.weights = {**_DEFAULT_WEIGHTS, **(weights or {})}
        if unknown_terms := self.weights.keys() - _DEFAULT_WEIGHTS.keys():
            raise create_unknown_name_error("key of weights", min(unknown_terms), list(_DEFAULT_WEIGHTS))
        if ablation is not None:
            if ablation not in ABLATIONS:
                raise create_unknown_name_error("ablation", ablation, list(ABLATIONS))
            self.weights.update(dict.fromkeys(ABLATIONS[ablation], 0.0))
        self.patch_size = patch_size
        self.geometry = geometry
        self.ablation = ablation
        self.chunk = chunk
        self._given_generators = (to_canonical, to_target)
        self.style = style or StyleAlignmentLoss()
        self.total_variation = total_variation or SignAwareTotalVariation()
        self.consistency = consistency or ConsistencyLoss()
        self.optimizer = optimizer or partial(
            torch.optim.Adam, lr=1e-4, betas=(0.5, 0.999), weight_decay=5e-5, fused=True
        )

    def stages(self, context: Context) -> list[Stage]:
        if context.auxiliary is None:
            logger.info("No auxiliary images were given, so replay uses augmented target images.")
        self.context = context
        chunk = self.chunk
        # A CPU is no faster with more voxels at once, and the clone's activations are most of a batch's memory.
        if chunk is None and context.scans.device.type == "cpu":
            chunk = max(1, _CPU_VOXELS_PER_PASS // math.prod(context.scans.patch_size))
        updates = self.create_updates(context.initial_model, chunk=chunk)
        self.source_labels = SourceLabels(self.source, context.cache)
        return [Stage("clms", self.count_steps(context), self._sample_batch, updates)]

    def create_updates(self, model: SegmentationModel, *, chunk: int | None = None) -> list[Update]:
        """Return a step's updates. Their batch holds `patch`, `whole`, `auxiliary`, and the last two's `*_labels`."""
        self.source = model.replace(translator=None).eval().requires_grad_(False)
        self.clone = copy.deepcopy(self.source).requires_grad_(True)
        self.to_canonical, self.to_target = (
            move_to_device(generator or _create_generator(model), model.device) for generator in self._given_generators
        )
        self.style.reset(self.source)
        generator_parameters = [*self.to_canonical.parameters(), *self.to_target.parameters()]
        # An ablated update is omitted, because with zero loss weights it would still apply weight decay.
        updates = []
        if self.ablation != "no_patches":
            updates.append(Update(self.optimizer(generator_parameters), self._compute_patch_losses))
        updates.append(Update(self.optimizer(generator_parameters), self._compute_whole_losses))
        if self.ablation != "no_continual":
            optimizer = self.optimizer([*generator_parameters, *self.clone.parameters()])
            groups = [(key, f"{key}_labels") for key in _CLONE_TERMS] if chunk == 1 else []
            updates.append(Update(optimizer, self._compute_continual_losses, chunk=chunk, groups=groups))
        return updates

    def result(self) -> SegmentationModel:
        return self.clone.replace(translator=self.to_canonical)

    def _sample_batch(self, rng: torch.Generator, step: int) -> Batch:
        context = self.context
        whole, whole_keys = self._sample_images(rng, context.scans)
        auxiliary, auxiliary_keys = self._sample_images(rng, context.auxiliary or context.scans)
        if context.auxiliary is None:
            auxiliary = RandomAppearance()(rng, auxiliary)
            auxiliary_keys = []
        crop_size = [self.patch_size, self.patch_size]
        if context.scans.spatial_dims == 3:
            crop_size = [min(self.patch_size, length) for length in context.scans.patch_size]
        batch = {"whole": whole, "auxiliary": auxiliary, "patch": crop_random_patches(rng, crop_size, whole)[0]}
        if self.ablation != "no_continual":
            batch["whole_labels"] = self.source_labels(whole, whole_keys)
            batch["auxiliary_labels"] = self.source_labels(auxiliary, auxiliary_keys)
        return batch

    def _sample_images(self, rng: torch.Generator, sampler: PatchSampler) -> tuple[Tensor, list[Hashable]]:
        """Return augmented images, and for each a key if exactly that image can be drawn again."""
        geometry = self.geometry or RandomGeometry(flips=self.context.spec.flip_axes)
        indices = sampler.sample_indices(rng, self.batch_size)
        (images,) = sampler.get_patches(rng, indices)
        keys: list[Hashable] = []
        if type(geometry) is RandomGeometry and not geometry.requires_resampling and sampler.spatial_dims == 2:
            for index, flips in zip(indices, geometry.peek_flips(rng, len(indices)), strict=True):
                keys.append((sampler, index, flips) if sampler.fits_in_plane(index.scan_index) else None)
        return geometry(rng, images)[0], keys

    def _compute_patch_losses(self, batch: Batch) -> Losses:
        canonical = self.to_canonical(batch["patch"])
        patch = batch["patch"].expand_as(canonical)
        reconstruction, identity = self.to_target(torch.cat([canonical, patch])).chunk(2)
        return self._apply_loss_weights(
            patch_reconstruction=F.l1_loss(reconstruction, patch), patch_identity=F.l1_loss(identity, patch)
        )

    def _compute_whole_losses(self, batch: Batch) -> Losses:
        whole = batch["whole"]
        canonical = self.to_canonical(whole)
        reconstruction = self.to_target(canonical)
        return self._apply_loss_weights(
            style=self.style(self.source, reconstruction if self.ablation == "style_on_reconstruction" else canonical),
            reconstruction=F.l1_loss(reconstruction, whole.expand_as(canonical)),
            total_variation=self.total_variation(whole, canonical),
        )

    def _compute_continual_losses(self, batch: Batch) -> Losses:
        inputs = {key: batch[key] for key in _CLONE_TERMS if key in batch}
        if "whole" in inputs:
            canonical = self.to_canonical(inputs["whole"])
            inputs["whole"] = canonical if self.ablation == "clone_on_canonical" else self.to_target(canonical)
        all_logits = self.clone(torch.cat(torch.broadcast_tensors(*inputs.values())))
        losses = {
            _CLONE_TERMS[key]: self.consistency(logits, batch[f"{key}_labels"])
            for key, logits in zip(inputs, all_logits.chunk(len(inputs)), strict=True)
        }
        return self._apply_loss_weights(**losses)

    def _apply_loss_weights(self, **losses: Tensor) -> Losses:
        return {name: self.weights[name] * loss for name, loss in losses.items()}


def _create_generator(model: SegmentationModel) -> Generator:
    """Return a generator with the network's number of input channels, which is three if it repeats greyscale images."""
    channels = find_convolutions(model.network)[0].get_parameter("weight").shape[1]
    if model.spec.spatial_dims == 3:
        return Generator(channels=channels, widths=_GENERATOR_WIDTHS_3D, spatial_dims=3)
    return Generator(channels=channels)
