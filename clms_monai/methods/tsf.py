"""Target-specific fine-tuning (Li et al. 2023)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from clms_monai.losses.entropy import EntropyLoss
from clms_monai.losses.gated_crf import GatedCRFLoss
from clms_monai.losses.nuclear_norm import NuclearNormLoss
from clms_monai.methods.base import Batch, Losses, Requirements
from clms_monai.methods.fine_tuning import FineTuning
from clms_monai.networks.introspection import find_convolutions
from clms_monai.networks.norms import get_norm_parameters


@dataclass(kw_only=True, eq=False, repr=False)
class TSF(FineTuning):
    """Trains the norm layers and the first two convolutions on entropy, a CRF, the nuclear norm and a 90° rotation.

    Args:
        epochs: of the published schedule of loss weights, which is rescaled to the length of the run.
        as_released: omit the CRF and the nuclear norm, to which the authors' release gives no gradient.
    """

    requirements = Requirements(normalisation="parameters")
    epochs: int = 100
    batch_size: int = 2
    lr: float = 1e-5
    as_released: bool = False
    compact: ClassVar = {"steps": 100, "lr": 1e-5}

    def trained(self, network: nn.Module) -> Iterable[nn.Parameter]:
        first_convolutions = nn.ModuleList(find_convolutions(network)[:2])
        return [*get_norm_parameters(network), *first_convolutions.parameters()]

    def sample(self, rng: torch.Generator, step: int) -> Batch:
        self.current_epoch = math.floor(step / self.count_steps(self.context) * self.epochs)
        return super().sample(rng, step)

    def losses(self, batch: Batch) -> Losses:
        image = batch["image"]
        logits = self.segmenter(image)
        foreground_entropy = EntropyLoss(weights=[0] + [1] * self.context.spec.class_count)
        losses = {"entropy": len(image) * foreground_entropy(logits), "rotation": logits.new_zeros(())}
        rotation_weight = math.exp(-(self.current_epoch**2))
        if rotation_weight > 1e-6:
            rotated_logits = self.segmenter(image.rot90(-1, (2, 3)))
            losses["rotation"] = rotation_weight * F.mse_loss(rotated_logits, logits.rot90(-1, (2, 3)))
        if not self.as_released:
            losses["crf"] = min(1, 0.05 * self.current_epoch) * GatedCRFLoss()(logits, (image + 1) / 2)
            losses["nuclear_norm"] = 0.5 * NuclearNormLoss()(logits)
        return losses
