"""The modules that test-time adaptation needs from the source site: a normaliser, a label denoiser and an atlas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from monai.networks.nets import UNet
from torch import Tensor, nn

from clms_monai.losses.consistency import ConsistencyLoss
from clms_monai.methods.base import Batch, Context, Losses, Requirements, Stage, Update
from clms_monai.methods.fine_tuning import FineTuning
from clms_monai.methods.schedules import warm_up_then_decay
from clms_monai.networks.interpolation import resize_linear
from clms_monai.networks.normaliser import Normaliser
from clms_monai.redaction import get_logger
from clms_monai.transforms.augment import RandomAppearance, RandomGeometry
from clms_monai.transforms.class_maps import to_foreground_masks

logger = get_logger(__name__)

MIN_ATLAS_PATIENTS = 10
# The published corruption copies up to 200 boxes with sides of up to 20 voxels, on a grid of 64×256×256.
_MAX_BOX_COUNT = 200
_MAX_BOX_FRACTIONS = (20 / 64, 20 / 256, 20 / 256)


class ShapeParts(nn.Module):
    """The three parts. The denoiser and the atlas work on one `grid` (slices, rows, columns) that spans each scan."""

    def __init__(self, *, channels: int, classes: int, grid: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.grid = list(grid)
        self.normaliser = Normaliser(channels=channels)
        # The first layer is strided, so no skip connection passes the noisy labels at full resolution.
        self.denoiser = UNet(3, classes, classes + 1, widths, [2] * (len(widths) - 1), num_res_units=1)
        self.atlas = nn.Buffer(torch.zeros(1, classes, *grid))

    def resample_to_grid(self, masks: Tensor) -> Tensor:
        """Resample `masks` (K, rows, columns, slices) to (1, K, *grid)."""
        return resize_linear(masks.movedim(-1, 1)[None].to(self.atlas), self.grid)

    def resample_from_grid(self, masks: Tensor, shape: Sequence[int]) -> Tensor:
        """Resample `masks` (1, K, *grid) to (K, *shape), where `shape` is (rows, columns, slices)."""
        return resize_linear(masks, [shape[2], shape[0], shape[1]])[0].movedim(1, -1)


@dataclass(kw_only=True, eq=False, repr=False)
class ShapePartsTraining(FineTuning):
    """Fits the normaliser in front of the frozen network, and the denoiser to corrupted labels.

    Args:
        steps: of the denoiser. The normaliser is trained for `normaliser_fraction` of that.
        patient_count: of the scans. An atlas of few patients would show each one's outline, so it stays empty.
    """

    requirements = Requirements(labels="required", parts=True, spatial_dims=(2,))
    steps: int | None = 30_000
    batch_size: int = 16
    lr: float = 1e-3
    normaliser_fraction: float = 0.1
    patient_count: int = 0
    compact: ClassVar = {"steps": 400, "batch_size": 8}

    def stages(self, context: Context) -> list[Stage]:
        assert isinstance(context.parts, ShapeParts)
        self.context = context
        self.parts = context.parts
        self.segmenter = context.initial_model.eval().requires_grad_(False).replace(translator=self.parts.normaliser)
        self.loss = ConsistencyLoss(batch=True, smooth=1.0)
        if self.patient_count >= MIN_ATLAS_PATIENTS:
            self._compute_atlas(context.scans.labels)
        else:
            logger.warning("The scans are from fewer than %d patients, so no atlas is stored.", MIN_ATLAS_PATIENTS)
        step_count = self.count_steps(context)
        normaliser_update = Update(self.optimizer(), self.losses, warm_up_then_decay)
        denoiser_update = Update(
            torch.optim.Adam(self.parts.denoiser.parameters(), self.lr), self._compute_denoising_loss
        )
        return [
            Stage("normaliser", math.ceil(self.normaliser_fraction * step_count), self.sample, [normaliser_update]),
            Stage("denoiser", step_count, self._sample_corrupted_masks, [denoiser_update]),
        ]

    def sample(self, rng: torch.Generator, step: int) -> Batch:
        batch = self.sample_labelled(rng, self.context.scans)
        batch["image"] = RandomAppearance(chance=0.25)(rng, batch["image"])
        return batch

    def losses(self, batch: Batch) -> Losses:
        return {"normaliser": self.loss(self.segmenter(batch["image"]), batch["target"], batch["counted"])}

    def _compute_atlas(self, labels: Sequence[Tensor]) -> None:
        total = torch.zeros_like(self.parts.atlas)
        for label in labels:
            total += self._create_grid_masks(label)
        self.parts.atlas.copy_(F.avg_pool3d(total / len(labels), 3, stride=1, padding=1, count_include_pad=False))

    def _create_grid_masks(self, label: Tensor) -> Tensor:
        return self.parts.resample_to_grid(to_foreground_masks(label[0], self.context.spec.class_count))

    def _sample_corrupted_masks(self, rng: torch.Generator, step: int) -> Batch:
        labels = self.context.scans.labels
        masks = self._create_grid_masks(labels[int(torch.randint(len(labels), (), generator=rng))])
        geometry = RandomGeometry(flips=self.context.spec.flip_axes, degrees=15, zoom=1.4, shift=0.08)
        slices_last = masks.movedim(2, -1)
        clean = geometry(rng, slices_last[:, :1], slices_last)[1].movedim(-1, 2)
        noisy = clean.clone()
        grid = torch.tensor(self.parts.grid)
        max_box_size = (grid * torch.tensor(_MAX_BOX_FRACTIONS)).ceil()
        for _ in range(int(torch.randint(_MAX_BOX_COUNT + 1, (), generator=rng))):
            box_size = (1 + torch.rand((), generator=rng) * max_box_size).long()
            destination, origin = (torch.rand(2, 3, generator=rng) * (grid - box_size + 1)).long()
            _get_box(noisy, destination, box_size).copy_(_get_box(clean, origin, box_size))
        return {"noisy": noisy, "clean": clean}

    def _compute_denoising_loss(self, batch: Batch) -> Losses:
        return {"denoiser": self.loss(self.parts.denoiser(batch["noisy"]), batch["clean"])}


def _get_box(batch: Tensor, origin: Tensor, size: Tensor) -> Tensor:
    """Return a view of the box at `origin` in the spatial axes of `batch`."""
    for dim, (start, length) in enumerate(zip(origin.tolist(), size.tolist(), strict=True), start=2):
        batch = batch.narrow(dim, start, length)
    return batch
