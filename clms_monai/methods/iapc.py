"""Importance-aware and prototype-contrast learning (Cao et al. 2024)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from clms_monai.losses.entropy import EntropyLoss
from clms_monai.losses.importance import ImportanceLoss
from clms_monai.methods.base import Batch, Losses
from clms_monai.methods.fine_tuning import FineTuning, get_non_norm_parameters
from clms_monai.methods.schedules import decay_polynomially
from clms_monai.methods.teachers import AveragedTeacher, Teacher
from clms_monai.networks.interpolation import resize_linear
from clms_monai.networks.introspection import capture_activations, find_encoder_stages
from clms_monai.runtime.devices import full_precision
from clms_monai.transforms.augment import RandomAppearance
from clms_monai.transforms.class_maps import prepend_background, to_class_logits, to_foreground_masks

_MAX_RARE_FRACTION = 1 / 32
_RARE_CLASS_WEIGHT = 7.0
_LABEL_SCALES = (0.75, 1.0, 1.25)
_FEATURE_STAGE_COUNT = 3  # prototypes are computed after this many encoder stages, or after the last
# The published run has 9,000 steps, of which 5,000 warm up, on a decay that would end at step 100,000.
_PUBLISHED_STEPS = 9000
_WARM_UP_FRACTION = 5 / 9
_DECAY_FRACTION = 0.09


@dataclass(kw_only=True, eq=False, repr=False)
class IAPC(FineTuning):
    """Trains on the source model's labels, weighted by its confidence, and on labels from each image's prototypes."""

    steps: int | None = _PUBLISHED_STEPS
    batch_size: int = 6
    weight_decay: float = 5e-4
    averaging: float = 0.9999
    compact: ClassVar = {"steps": 80, "lr": 1e-3}

    def prepare(self) -> None:
        context = self.context
        self.source = Teacher(self.segmenter)
        self.memory = AveragedTeacher(self.segmenter)
        self.labels = [
            context.cache.store_tensor(self.source.label_scan(scan, _LABEL_SCALES)) for scan in context.scans.scans
        ]
        example = context.scans.draw(torch.Generator(), 1)[0]
        self.feature_layers = [
            find_encoder_stages(model, example)[:_FEATURE_STAGE_COUNT][-1] for model in (self.segmenter, self.memory)
        ]
        self.absence_weights = nn.Buffer(torch.ones(context.spec.class_count + 1))

    def trained(self, network: nn.Module) -> Iterable[nn.Parameter]:
        return get_non_norm_parameters(network)

    def optimizer(self) -> Optimizer:
        return self.create_deeplab_sgd(nesterov=True)

    def schedule(self, progress: float) -> float:
        if progress < _WARM_UP_FRACTION:
            return 0.1 + 0.9 * progress / _WARM_UP_FRACTION
        return decay_polynomially(_DECAY_FRACTION * progress)

    def sample(self, rng: torch.Generator, step: int) -> Batch:
        original, label = self.context.scans.draw(rng, self.batch_size, self.labels)
        masks = to_foreground_masks(label[:, 0], self.context.spec.class_count, dim=1).float()
        warped, masks = self.mirror_randomly(rng, original, masks, zoom=1.2)
        label = prepend_background(masks).max(1).indices
        return {"image": RandomAppearance()(rng, warped), "warped": warped, "original": original, "label": label}

    def losses(self, batch: Batch) -> Losses:
        with capture_activations(outputs=self.feature_layers) as activations:
            logits = to_class_logits(self.segmenter(batch["image"]))
            memory_logits = to_class_logits(self.memory(batch["original"]))
        features, memory_features = (activations.outputs[layer].float() for layer in self.feature_layers)
        similarity, is_present = compute_prototype_similarity(features, memory_features, memory_logits)
        similarity = resize_linear(similarity, logits.shape[2:])
        is_absent = ~is_present.view(*is_present.shape, *[1] * (logits.ndim - 2))
        prototype_label = similarity.masked_fill(is_absent, -2).max(1).indices
        label = batch["label"]
        weights = self._update_class_weights(label)
        enhanced = F.cross_entropy(logits, prototype_label, weights, reduction="none") * (prototype_label == label)
        symmetric = F.cross_entropy(logits, prototype_label) + F.cross_entropy(similarity, logits.max(1).indices)
        return {
            "importance": 0.2 * ImportanceLoss()(logits, label, self.source(batch["warped"]), weights),
            "enhanced": 0.5 * enhanced.mean(),
            "symmetric": 0.04 * symmetric,
            "entropy": 2 * EntropyLoss()(logits),
        }

    def after(self, rng: torch.Generator, step: int) -> None:
        self.memory.update_ema(self.segmenter, self.averaging, buffer_decay=0.0)

    def _update_class_weights(self, label: Tensor) -> Tensor:
        """Return weights (K + 1,) that are higher for classes that are rare in `label`, or were recently absent."""
        fractions = F.one_hot(label.flatten(), len(self.absence_weights)).float().mean(0)
        self.absence_weights.lerp_(torch.where(fractions == 0, _RARE_CLASS_WEIGHT, 1.0), 0.1)
        return torch.where(fractions < _MAX_RARE_FRACTION, _RARE_CLASS_WEIGHT, 1.0) * self.absence_weights


def compute_prototype_similarity(
    features: Tensor, memory_features: Tensor, memory_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Compare `features` (B, C, *spatial) with each image's mean `memory_features` of each predicted class.

    Returns:
        The cosines (B, K + 1, *spatial), and whether each image contains each class, (B, K + 1).
    """
    predicted = resize_linear(memory_logits, memory_features.shape[2:]).max(1).indices
    membership = F.one_hot(predicted.flatten(1), memory_logits.shape[1]).float()
    with full_precision(features):  # cosines that are rounded to bfloat16 often tie
        prototypes = F.normalize(memory_features.flatten(2) @ membership)
        cosines = torch.einsum("bc...,bck->bk...", F.normalize(features), prototypes)
    return cosines, membership.sum(1) > 0
