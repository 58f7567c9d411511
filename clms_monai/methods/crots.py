"""Cross-domain teacher–student learning (Luo et al. 2024)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.data.sampler import crop_patch
from clms_monai.methods.base import Batch, Context, Losses, Stage, Update
from clms_monai.methods.fine_tuning import FineTuning, get_non_norm_parameters
from clms_monai.methods.schedules import decay_by_cosine
from clms_monai.methods.teachers import AveragedTeacher
from clms_monai.networks.layers import SIZE_MULTIPLE
from clms_monai.networks.norms import evaluation_mode
from clms_monai.transforms.augment import RandomAppearance
from clms_monai.transforms.class_maps import to_class_logits

_CONFIDENCE_THRESHOLD = 0.968
_TILES_PER_SIDE = 4
_DISTILLATION_LR_FACTOR = 10.0


class _Tile(NamedTuple):
    scan_index: int
    origin: list[int]  # (row, column, slice)


@dataclass(kw_only=True, eq=False, repr=False)
class CROTS(FineTuning):
    """Distils the source model's labels. Then a student learns an averaged teacher's on mosaics, and replays tiles.

    Args:
        epochs: of both stages together; each takes half.
        lr: of the second stage. The first uses ten times as much.
    """

    epochs: int = 20
    lr: float = 1e-5
    compact: ClassVar = {"steps": 100, "lr": 1e-6}

    def stages(self, context: Context) -> list[Stage]:
        step_count = math.ceil(self.count_steps(context) / 2)
        update = self.create_update(context)
        distillation = Update(
            self.optimizer(), self._compute_distillation_loss, lambda progress: _DISTILLATION_LR_FACTOR
        )
        return [
            Stage("distillation", step_count, self._sample_pseudo_labelled_batch, [distillation]),
            Stage("self-distillation", step_count, self.sample, [update], self.after),
        ]

    def prepare(self) -> None:
        sampler = self.context.scans
        self.teacher = AveragedTeacher(self.segmenter)
        self.labels = [self.context.cache.store_tensor(self.teacher.label_scan(scan)) for scan in sampler.scans]
        side = SIZE_MULTIPLE * max(1, round(min(sampler.patch_size[:2]) / _TILES_PER_SIDE / SIZE_MULTIPLE))
        self.tile_size = (side, side, sampler.slices_per_patch)
        self.tiles = [tile for index in range(len(self.labels)) for tile in self._find_foreground_tiles(index)]

    def _find_foreground_tiles(self, scan_index: int) -> list[_Tile]:
        label = self.labels[scan_index]
        if any(length < size for length, size in zip(label.shape[1:], self.tile_size, strict=True)):
            return []
        grid_positions = F.max_pool3d(label.float(), self.tile_size)[0].nonzero()
        return [_Tile(scan_index, origin) for origin in (grid_positions * torch.tensor(self.tile_size)).tolist()]

    def trained(self, network: nn.Module) -> Iterable[nn.Parameter]:
        return get_non_norm_parameters(network)

    def schedule(self, progress: float) -> float:
        return decay_by_cosine(progress)

    def _sample_pseudo_labelled_batch(self, rng: torch.Generator, step: int) -> Batch:
        image, label = self.context.scans.draw(rng, self.batch_size, self.labels)
        return {"image": image, "label": label}

    def _compute_distillation_loss(self, batch: Batch) -> Losses:
        return {"distillation": self._compute_cross_entropy(batch["image"], batch["label"])}

    def sample(self, rng: torch.Generator, step: int) -> Batch:
        if step == 0:
            self.teacher.load_weights(self.segmenter)
        (original,) = self.context.scans.draw(rng, self.batch_size)
        probabilities = to_class_logits(self.teacher(original)).softmax(1)
        mosaic = create_mosaic(rng, torch.cat([original, probabilities], dim=1))
        image, probabilities = mosaic.tensor_split([original.shape[1]], dim=1)
        image, probabilities = self.mirror_randomly(rng, image, probabilities)
        confidence, label = probabilities.max(1, keepdim=True)
        batch = {"image": RandomAppearance(strength=0.6)(rng, image), "label": label, "confidence": confidence}
        if self.tiles:
            batch["tile"], batch["tile_label"] = self._sample_tiles(rng)
        return batch

    def _sample_tiles(self, rng: torch.Generator) -> list[Tensor]:
        sampler = self.context.scans
        samples = []
        for tile_index in torch.randint(len(self.tiles), (self.batch_size,), generator=rng).tolist():
            scan_index, origin = self.tiles[tile_index]
            tensors = [sampler.scans[scan_index].image, self.labels[scan_index]]
            samples.append(crop_patch(tensors, origin, self.tile_size))
        batches = [torch.stack(tiles) for tiles in zip(*samples, strict=True)]
        batches = [batch.to(sampler.device, non_blocking=True).float() for batch in batches]
        return batches if sampler.spatial_dims == 3 else [batch[..., 0] for batch in batches]

    def losses(self, batch: Batch) -> Losses:
        confident_fraction = (batch["confidence"] >= _CONFIDENCE_THRESHOLD).float().mean()
        losses = {"mosaic": confident_fraction * self._compute_cross_entropy(batch["image"], batch["label"])}
        if self.tiles:
            # Every tile contains foreground and is a few pixels wide in deep layers, which would bias the statistics.
            with evaluation_mode(self.segmenter):
                losses["tiles"] = 0.1 * self._compute_cross_entropy(batch["tile"], batch["tile_label"])
        return losses

    def after(self, rng: torch.Generator, step: int) -> None:
        self.teacher.update_ema(self.segmenter, min(1 - 1 / (step + 1), 0.99), buffer_decay=1.0)

    def _compute_cross_entropy(self, image: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(to_class_logits(self.segmenter(image)), label[:, 0].long())


def create_mosaic(rng: torch.Generator, images: Tensor) -> Tensor:
    """Keep the first in-plane quadrant of each of `images` (B, C, *spatial), and take the others from random images."""
    mosaics = images.clone()
    in_plane_size = torch.tensor(images.shape[2:4])
    for mosaic in mosaics:
        centre_fraction = 0.2 + 0.6 * torch.distributions.Beta(0.25, 0.25).sample([2])
        row, column = (in_plane_size * centre_fraction).long().tolist()
        quadrants = list(product((slice(row), slice(row, None)), (slice(column), slice(column, None))))
        source_indices = torch.randint(len(images), (3,), generator=rng)
        for (rows, columns), source_index in zip(quadrants[1:], source_indices, strict=True):
            mosaic[:, rows, columns] = images[source_index, :, rows, columns]
    return mosaics
