"""AdaptSegNet (Tsai et al. 2018), in its single-level form."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.optim import Optimizer

from clms_monai.losses.adversarial import DomainLoss
from clms_monai.methods.adabn import create_statistics_stage
from clms_monai.methods.base import Batch, Context, Losses, Requirements, Stage, Update
from clms_monai.methods.fine_tuning import FineTuning, compute_source_loss
from clms_monai.methods.schedules import decay_polynomially
from clms_monai.networks.discriminator import Discriminator
from clms_monai.transforms.class_maps import to_class_logits

_SOURCE_DOMAIN = 0
_TARGET_DOMAIN = 1
_DECAY_FRACTION = 0.6  # the published run stops at step 150,000 of a decay over 250,000


@dataclass(kw_only=True, eq=False, repr=False)
class AdaptSegNet(FineTuning):
    """Trains on the source's labels, and for target outputs that a discriminator classifies as the source's."""

    requirements = Requirements(source=True)
    steps: int | None = 150_000
    batch_size: int = 1
    lr: float = 2.5e-4
    weight_decay: float = 5e-4
    adversarial: float = 1e-3
    discriminator_lr: float = 1e-4
    discriminator_width: int = 64
    compact: ClassVar = {"steps": 80, "batch_size": 4, "discriminator_width": 16, "lr": 2.5e-4}
    settings_3d: ClassVar = {"batch_size": 1, "discriminator_width": 16}

    def stages(self, context: Context) -> list[Stage]:
        segmenter_update = self.create_update(context)
        optimizer = torch.optim.Adam(self.discriminator.parameters(), self.discriminator_lr, betas=(0.9, 0.99))
        updates = [segmenter_update, Update(optimizer, self._compute_discriminator_losses, self.schedule)]
        # Source and target batches pass separately, and leave running statistics that fit neither.
        return [Stage("adaptation", self.count_steps(context), self.sample, updates), create_statistics_stage(self)]

    def prepare(self) -> None:
        spec = self.context.spec
        self.discriminator = Discriminator(
            classes=spec.class_count + 1, width=self.discriminator_width, spatial_dims=spec.spatial_dims
        )

    def optimizer(self) -> Optimizer:
        return self.create_deeplab_sgd()

    def schedule(self, progress: float) -> float:
        return decay_polynomially(_DECAY_FRACTION * progress)

    def sample(self, rng: torch.Generator, step: int) -> Batch:
        return self.sample_source_batch(rng) | super().sample(rng, step)

    def losses(self, batch: Batch) -> Losses:
        source_logits = self.segmenter(batch["source_image"])
        target_probabilities = to_class_logits(self.segmenter(batch["image"])).softmax(1)
        self.probabilities_by_domain = {
            _SOURCE_DOMAIN: to_class_logits(source_logits.detach()).softmax(1),
            _TARGET_DOMAIN: target_probabilities.detach(),
        }
        self.discriminator.requires_grad_(False)
        return {
            "source": compute_source_loss(source_logits, batch),
            "adversarial": self.adversarial * DomainLoss()(self.discriminator(target_probabilities), _SOURCE_DOMAIN),
        }

    def _compute_discriminator_losses(self, batch: Batch) -> Losses:
        self.discriminator.requires_grad_(True)
        losses = [
            DomainLoss()(self.discriminator(probabilities), domain)
            for domain, probabilities in self.probabilities_by_domain.items()
        ]
        return {"discriminator": torch.stack(losses).mean()}
