"""Prototype-anchored feature alignment, then contrastive learning (Yu et al. 2023)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.losses.entropy import compute_voxel_entropy
from clms_monai.losses.pixel_contrast import PixelContrastLoss
from clms_monai.losses.prototype_transport import PrototypeTransportLoss
from clms_monai.methods.base import Batch, Context, Losses, Stage, Update
from clms_monai.methods.fine_tuning import FineTuning
from clms_monai.methods.teachers import Teacher
from clms_monai.models.model import SegmentationModel
from clms_monai.networks.interpolation import resize_linear
from clms_monai.networks.introspection import capture_activations, find_convolutions, find_output_layer
from clms_monai.transforms.class_maps import to_class_logits

_QUERY_COUNT = 64
_NEGATIVE_COUNT = 256
_MIN_CLASS_PIXELS = 6
_MIN_QUERY_PROBABILITY = 0.3
_MAX_NEGATIVE_RANK = 4


@dataclass(kw_only=True, eq=False, repr=False)
class PAFACL(FineTuning):
    """Moves features towards the frozen output layer's weights, then away from unreliable pixels of other classes.

    Args:
        epochs: of both stages together; each takes half.
        queue: the number of negatives that are kept for each class; 5/3 of that for the background.
    """

    epochs: int = 10
    batch_size: int = 16
    weight_decay: float = 5e-4
    queue: int = 30_000
    compact: ClassVar = {"steps": 60, "batch_size": 8, "lr": 1e-5}

    def stages(self, context: Context) -> list[Stage]:
        self.stage_steps = math.ceil(self.count_steps(context) / 2)
        alignment = self.create_update(context)
        contrast = Update(self.optimizer(), self._compute_contrast_loss, self._decay_contrast_rate)
        return [
            Stage("alignment", self.stage_steps, self.sample, [alignment]),
            Stage("contrast", self.stage_steps, self.sample, [contrast], before=self._start_contrast_step),
        ]

    def prepare(self) -> None:
        self.teacher = Teacher(self.segmenter)
        prototype_count = self.context.spec.class_count + 1
        self.prototypes = _get_class_prototypes(self.segmenter.network, prototype_count)
        self.transport_loss = PrototypeTransportLoss(classes=prototype_count)
        empty_queue = self.prototypes[:0].bfloat16()
        self.negatives = [empty_queue] * prototype_count

    def get_extra_state(self) -> list[Tensor]:
        return self.negatives

    def set_extra_state(self, state: list[Tensor]) -> None:
        self.negatives = [queue.to(self.prototypes.device) for queue in state]

    def trained(self, network: nn.Module) -> Iterable[nn.Parameter]:
        frozen = set(find_output_layer(network).parameters())
        return [weight for weight in network.parameters() if weight not in frozen]

    def schedule(self, progress: float) -> float:
        return 0.8 ** (round(progress * self.stage_steps) // 5)

    def losses(self, batch: Batch) -> Losses:
        features, logits = _compute_pixel_features(self.segmenter, batch["image"])
        return {"transport": self.transport_loss(features, logits, self.prototypes)}

    def _decay_contrast_rate(self, progress: float) -> float:
        return 0.95 ** (round(progress * self.stage_steps) // 10)

    def _start_contrast_step(self, rng: torch.Generator, step: int) -> None:
        if step == 0:
            self.teacher.load_weights(self.segmenter)
        self.unreliable_fraction = 0.2 * (1 - step / self.stage_steps)

    def _compute_contrast_loss(self, batch: Batch) -> Losses:
        features, _ = _compute_pixel_features(self.segmenter, batch["image"])
        keys, logits = _compute_pixel_features(self.teacher.model, batch["image"])
        probabilities = logits.softmax(1)
        is_reliable, is_unreliable = self._split_by_entropy(logits)
        ranks = logits.argsort(1, descending=True).argsort(1)
        # With two classes none ranks third, so the class that was not predicted is used.
        is_unlikely = (ranks >= min(2, logits.shape[1] - 1)) & (ranks <= _MAX_NEGATIVE_RANK)
        terms = []
        for class_index in range(logits.shape[1]):
            queue = self._enqueue_negatives(class_index, keys[is_unreliable & is_unlikely[:, class_index]])
            is_positive = is_reliable & (ranks[:, class_index] == 0)
            queries = features[is_positive & (probabilities[:, class_index] > _MIN_QUERY_PROBABILITY)]
            if len(queries) and len(queue):
                queries = queries[torch.randint(len(queries), (_QUERY_COUNT,))]
                negatives = queue[torch.randint(len(queue), (_QUERY_COUNT, _NEGATIVE_COUNT))].float()
                terms.append(PixelContrastLoss()(queries, keys[is_positive].mean(0), negatives))
        if len(terms) < 2:
            return {"contrast": 0 * features.sum()}  # zero, with a graph for the backward pass
        return {"contrast": torch.stack(terms).mean()}

    def _enqueue_negatives(self, class_index: int, features: Tensor) -> Tensor:
        capacity = self.queue if class_index else self.queue * 5 // 3
        # bfloat16, because autocast on a CPU cannot concatenate float16.
        self.negatives[class_index] = torch.cat([self.negatives[class_index], features.bfloat16()])[-capacity:]
        return self.negatives[class_index]

    def _split_by_entropy(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return masks (pixels,) of the reliable and the unreliable pixels, by quantiles within each class."""
        entropy = compute_voxel_entropy(logits)
        predicted = logits.argmax(1)
        is_reliable = torch.zeros_like(predicted, dtype=torch.bool)
        is_unreliable = torch.zeros_like(is_reliable)
        for class_index in range(logits.shape[1]):
            is_member = predicted == class_index
            if is_member.sum() >= _MIN_CLASS_PIXELS:
                fraction = self.unreliable_fraction if class_index else self.unreliable_fraction / 4
                low, high = entropy[is_member].quantile(entropy.new_tensor([0.9 - fraction, 1 - fraction]))
                is_reliable |= is_member & (entropy <= low)
                is_unreliable |= is_member & (entropy >= high)
        return is_reliable, is_unreliable


def _get_class_prototypes(network: nn.Module, prototype_count: int) -> Tensor:
    """Return the output layer's weights as (prototype_count, C), summed over its kernel positions and branches."""
    branch_weights = []
    for convolution in find_convolutions(find_output_layer(network)):
        weight = convolution.get_parameter("weight").flatten(2).sum(2)
        branch_weights.append(weight.T if convolution.transposed else weight)
    prototypes = to_class_logits(torch.stack(branch_weights).sum(0).T).T
    # Several sigmoid channels have no background row.
    return F.pad(prototypes, (0, 0, prototype_count - len(prototypes), 0))


def _compute_pixel_features(model: SegmentationModel, image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output layer's input (pixels, C), and the class logits on the same grid (pixels, K + 1)."""
    output_layer = find_output_layer(model.network)
    with capture_activations(inputs=[output_layer]) as activations:
        logits = to_class_logits(model(image))
    features = activations.inputs[output_layer].float()
    logits = resize_linear(logits, features.shape[2:])
    return features.movedim(1, -1).flatten(0, -2), logits.movedim(1, -1).flatten(0, -2)
