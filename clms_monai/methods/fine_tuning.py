"""The base of most methods: one optimiser that continues to train some of the model's weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from clms_monai.data.sampler import PatchSampler, SliceIndex
from clms_monai.losses.consistency import ConsistencyLoss
from clms_monai.methods.base import Batch, Context, Losses, Method, Stage, Update
from clms_monai.methods.labelled_batches import get_labelled_batch
from clms_monai.models.model import SegmentationModel
from clms_monai.networks.introspection import find_output_layer
from clms_monai.networks.norms import get_norm_parameters
from clms_monai.transforms.augment import RandomGeometry

_HEAD_LR_FACTOR = 10
_LEFT_RIGHT_AXIS = 1


@dataclass(kw_only=True, eq=False, repr=False)
class FineTuning(Method):
    """A subclass defines `losses`, and overrides any other hook. Its dataclass fields are its settings.

    Attributes:
        context: the data, among it the sampler `context.scans`.
        segmenter: the `SegmentationModel` that is trained.
    """

    steps: int | None = None
    epochs: int = 50
    batch_size: int = 4
    lr: float = 1e-4
    weight_decay: float = 0.0

    def stages(self, context: Context) -> list[Stage]:
        update = self.create_update(context)
        return [Stage("adaptation", self.count_steps(context), self.sample, [update], self.after)]

    def result(self) -> SegmentationModel:
        return self.segmenter

    def create_update(self, context: Context) -> Update:
        """Store the model, unfreeze the weights that `trained` returns, and return the update that trains them."""
        self.context = context
        self.segmenter = context.initial_model.requires_grad_(False).eval()
        self.prepare()
        self.to(context.scans.device)
        for weight in self.trained(self.segmenter.network):
            weight.requires_grad_(True)
        self.set_mode(self.segmenter.network)
        return Update(self.optimizer(), self.losses, self.schedule)

    def prepare(self) -> None:
        """Create any further modules, while `segmenter` is still the unadapted model."""

    def trained(self, network: nn.Module) -> Iterable[nn.Parameter]:
        """Return the parameters of `network` to train."""
        return network.parameters()

    def set_mode(self, network: nn.Module) -> None:
        """Set layers of `network`, which is in evaluation mode, to training mode. By default, all of them."""
        network.train()

    def optimizer(self) -> Optimizer:
        """Return a new optimiser of the trainable parameters."""
        return torch.optim.Adam(self.get_trainable_parameters(), self.lr, weight_decay=self.weight_decay, fused=True)

    def schedule(self, progress: float) -> float:
        """Return the factor on the learning rate at `progress`, from 0 to 1."""
        return 1.0

    def sample(self, rng: torch.Generator, step: int) -> Batch:
        """Return the batch of one step. By default it holds `image`, (B, C, *patch_size)."""
        return {"image": self.context.scans.draw(rng, self.batch_size)[0]}

    def losses(self, batch: Batch) -> Losses:
        """Return named scalar losses, whose sum is minimised."""
        raise NotImplementedError

    def after(self, rng: torch.Generator, step: int) -> None:
        """Run after each step."""

    def get_trainable_parameters(self) -> list[nn.Parameter]:
        return [weight for weight in self.segmenter.parameters() if weight.requires_grad]

    def create_deeplab_sgd(self, *, nesterov: bool = False) -> Optimizer:
        """Return SGD as the DeepLab releases configure it, with ten times the rate for the output layer."""
        head = set(find_output_layer(self.segmenter.network).parameters())
        parameters = self.get_trainable_parameters()
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in parameters if weight not in head]},
            {"params": [weight for weight in parameters if weight in head], "lr": self.lr * _HEAD_LR_FACTOR},
        ]
        return torch.optim.SGD(groups, self.lr, momentum=0.9, weight_decay=self.weight_decay, nesterov=nesterov)

    def sample_labelled(
        self, rng: torch.Generator, sampler: PatchSampler | None, candidates: Sequence[SliceIndex] | None = None
    ) -> Batch:
        """Return randomly mirrored patches with the keys of `get_labelled_batch`."""
        assert sampler is not None
        spec = self.context.spec
        indices = sampler.sample_indices(rng, self.batch_size, candidates)
        geometry = RandomGeometry(flips=spec.flip_axes)
        return get_labelled_batch(rng, sampler, indices, class_count=spec.class_count, geometry=geometry)

    def sample_source_batch(self, rng: torch.Generator) -> Batch:
        """Return `sample_labelled` of the source scans, with the prefix `source_` on each key."""
        batch = self.sample_labelled(rng, self.context.source)
        return {f"source_{key}": value for key, value in batch.items()}

    def mirror_randomly(self, rng: torch.Generator, *batches: Tensor, zoom: float = 1.0) -> list[Tensor]:
        """Mirror half of the images and their maps from left to right, if the model allows that flip."""
        flips = tuple(axis for axis in self.context.spec.flip_axes if axis == _LEFT_RIGHT_AXIS)
        return RandomGeometry(flips=flips, zoom=zoom)(rng, *batches)


def compute_source_loss(logits: Tensor, batch: Batch) -> Tensor:
    """Return the cross-entropy of `logits` (B, C, *patch_size) against the labels from `sample_source_batch`."""
    return ConsistencyLoss(dice=0)(logits, batch["source_target"], batch["source_counted"])


def get_non_norm_parameters(network: nn.Module) -> list[nn.Parameter]:
    """Return the parameters outside norm layers. The DeepLab releases train these, and update running statistics."""
    frozen = set(get_norm_parameters(network))
    return [weight for weight in network.parameters() if weight not in frozen]
