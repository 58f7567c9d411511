"""The default method: align the model without training, then self-train with constraints against drift."""

import copy
import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clms_monai.data.sampler import PatchSampler, SliceIndex, crop_random_patches
from clms_monai.data.scan import Scan, to_slice_major
from clms_monai.errors import InputError
from clms_monai.io.label_maps import IGNORE_LABEL
from clms_monai.losses.consistency import ConsistencyLoss
from clms_monai.methods import alignment, pseudo_labels
from clms_monai.methods.base import Batch, Context, Losses, Method, OptimizerFactory, Requirements, Stage, Update
from clms_monai.methods.teachers import AveragedTeacher, Teacher
from clms_monai.models.activations import ScanOutput, find_covered_regions, to_exclusive_logits
from clms_monai.models.model import SegmentationModel
from clms_monai.networks.norms import evaluation_mode
from clms_monai.runtime.devices import autocast
from clms_monai.transforms.augment import RandomAppearance, RandomGeometry, mix_boxes
from clms_monai.transforms.class_maps import foreground_probabilities, prepend_background, to_foreground_masks
from clms_monai.transforms.postprocess import smooth_across_slices

_DEFAULT_STEP_COUNT = 120
_CPU_VOXELS_PER_PASS = 4 * 512**2
_FOREGROUND_SAMPLE_FRACTION = 0.8


@dataclass
class _State:
    """What a checkpoint holds besides weights. Maps are (K, rows, columns, slices).

    Attributes:
        class_confidence: the weight of the aligned model in each class's target, (K,).
        aligned_probabilities: the aligned model's, by scan index, for every scan that has been in a round.
        round_scans: the indices of the current round's scans.
        round_probabilities: their probabilities at the start of the round.
        round_regions: for each of them, the voxels where each class is allowed.
    """

    translator_index: int = 0
    uses_target_statistics: bool = False
    class_confidence: Tensor = field(default_factory=lambda: torch.ones(1))
    aligned_probabilities: dict[int, Tensor] = field(default_factory=dict)
    round_scans: list[int] = field(default_factory=list)
    round_probabilities: list[Tensor] = field(default_factory=list)
    round_regions: list[Tensor] = field(default_factory=list)


class _PseudoLabel(NamedTuple):
    """A scan's `probabilities`, and the `region` in which each class is allowed, both (K, rows, columns, slices)."""

    probabilities: Tensor
    region: Tensor


class _RoundSampler:
    """Samples the scans of one round, most often in the slices in which `regions` allow some class."""

    def __init__(self, patches: PatchSampler, regions: list[Tensor]) -> None:
        self.patches = patches
        self.foreground_slices = patches.find_occupied_slices(regions)
        self.background_slices = sorted(set(patches.indices) - set(self.foreground_slices))

    def sample_indices(self, rng: torch.Generator, count: int) -> list[SliceIndex]:
        indices = []
        for value in torch.rand(count, generator=rng):
            candidates = self.foreground_slices if value < _FOREGROUND_SAMPLE_FRACTION else self.background_slices
            indices += self.patches.sample_indices(rng, 1, candidates)
        return indices


def compute_default_chunk(sampler: PatchSampler, batch_size: int) -> int | None:
    """Return the number of patches in one pass: about a million voxels on a CPU, and otherwise None, for all."""
    if sampler.device.type != "cpu":
        return None
    pass_count = math.ceil(batch_size * math.prod(sampler.patch_size) / _CPU_VOXELS_PER_PASS)
    return math.ceil(batch_size / pass_count)


class CLMSPlus(Method):
    """Aligns appearance and statistics where that helps, then trains a student on an averaged teacher's labels.

    Args:
        round_steps: the number of steps after which the teacher labels whole scans again, and becomes a candidate.
        translate: consider a `ToneTranslator` for the aligned model.
        reestimate: consider the target's batch-norm statistics for the aligned model.
        whole_scans: smooth labels across slices, and restrict them to the vicinity of what post-processing keeps.
        hold_volume: keep each slice's foreground area within the bounds that the aligned model gives.
        confidence: in 2D images, pixels whose label has a lower probability are left out.
        mixing: the probability that a box of one 2D image is pasted into another. Volumes are not mixed.
        averaging: the decay of the teacher's moving average.
        replay: the weight of agreement with the unadapted model on auxiliary images, if there are any.
        chunk: the maximum number of patches in one pass. By default all, but on a CPU about a million voxels.
    """

    requirements = Requirements(labels="optional", auxiliary=True, judge=True)
    settings_3d: ClassVar = {"batch_size": 1}

    def __init__(
        self,
        *,
        steps: int | None = None,
        batch_size: int = 8,
        round_steps: int = 40,
        translate: bool = True,
        reestimate: bool = True,
        whole_scans: bool = True,
        hold_volume: bool = True,
        confidence: float = 0.8,
        mixing: float = 0.7,
        averaging: float = 0.95,
        replay: float = 0.1,
        chunk: int | None = None,
        appearance: RandomAppearance | None = None,
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        steps = _DEFAULT_STEP_COUNT if steps is None else steps
        for name, value in {"steps": steps, "round_steps": round_steps}.items():
            if value < 1:
                raise InputError(f"{name} must be a positive integer, got {value!r}.")
        super().__init__(steps=steps, batch_size=batch_size)
        self.round_steps = round_steps
        self.translate = translate
        self.reestimate = reestimate
        self.whole_scans = whole_scans
        self.hold_volume = hold_volume
        self.confidence = confidence
        self.mixing = mixing
        self.averaging = averaging
        self.replay = replay
        self.chunk = chunk
        self.appearance = appearance or RandomAppearance()
        self.optimizer = optimizer or partial(torch.optim.AdamW, lr=2e-4, fused=True)
        self.loss = ConsistencyLoss(dice=0)  # a Dice term makes the masks grow
        self.state = _State()
        self._round_sampler: _RoundSampler | None = None

    def stages(self, context: Context) -> list[Stage]:
        self.context = context
        # The three models take translated patches, so that a batch is translated only once.
        self.student = copy.deepcopy(context.initial_model.replace(translator=None)).requires_grad_(True).train()
        self.aligned_teacher = Teacher(self.student)
        self.teacher = AveragedTeacher(self.student)
        self.translators = [context.initial_model.translator]
        if self.translate:
            self.translators += alignment.create_candidate_translators(context)
        flip_axes = context.spec.flip_axes
        self.geometry = RandomGeometry(flips=flip_axes, degrees=180 if 0 in flip_axes else 15, zoom=1.25, shift=0.08)
        chunk = self.chunk or compute_default_chunk(context.scans, self.batch_size)
        update = Update(self.optimizer(self.student.parameters()), self._compute_losses, chunk=chunk)
        self_training = Stage(
            "self-training",
            self.count_steps(context),
            self._sample_batch,
            [update],
            before=self._start_round,
            after=self._update_teacher,
            candidate_every=self.round_steps,
        )
        return [Stage("alignment", 1, self._align_model), self_training]

    def result(self) -> SegmentationModel:
        return self._add_translator(self.teacher.model)

    def get_extra_state(self) -> dict[str, Any]:
        return dict(vars(self.state))

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.state = _State(**state)
        self._round_sampler = None

    def _add_translator(self, model: SegmentationModel) -> SegmentationModel:
        return model.replace(translator=self.translators[self.state.translator_index])

    def _align_model(self, rng: torch.Generator, step: int) -> Batch:
        context = self.context
        validator = context.validator
        assert validator is not None
        self.state.translator_index = alignment.select_translator(context.initial_model, self.translators, validator)
        aligned_model = self._add_translator(self.aligned_teacher.model)
        self.state.class_confidence = pseudo_labels.compute_class_confidence(validator.score_classes(aligned_model))
        if self.reestimate:
            self.state.uses_target_statistics = alignment.try_target_statistics(
                aligned_model, context.scans, validator, rng, max_batches=self.count_steps(context)
            )
        self.student.load_state_dict(self.aligned_teacher.model.state_dict())
        self.teacher.load_weights(self.student)
        return {}

    def _start_round(self, rng: torch.Generator, step: int) -> None:
        """Label a sample of whole scans: new ones by the aligned model, and volumes seen before by the teacher.

        A 2D image keeps the aligned model's labels. It has no neighbouring slices to correct the teacher's drift.
        """
        if step % self.round_steps:
            return
        context = self.context
        state = self.state
        patch_count = min(self.round_steps, self.count_steps(context)) * self.batch_size * context.world_size
        window_count = patch_count * context.scans.slices_per_patch * 4 // 3
        state.round_scans = context.scans.select_scans(rng, window_count, labelled_first=True)
        seen_indices = [index for index in state.round_scans if index in state.aligned_probabilities]
        new_indices = [index for index in state.round_scans if index not in state.aligned_probabilities]
        seen_volumes = [index for index in seen_indices if context.scans.scans[index].slice_count > 1]
        labels_by_scan = self._label_new_scans(new_indices) | self._label_scans(self.teacher.model, seen_volumes)
        for index in seen_indices:
            probabilities = state.aligned_probabilities[index]
            region = torch.ones_like(probabilities, dtype=torch.bool)
            labels_by_scan.setdefault(index, _PseudoLabel(probabilities, region))
        state.round_probabilities = [labels_by_scan[index].probabilities for index in state.round_scans]
        state.round_regions = [labels_by_scan[index].region for index in state.round_scans]
        self._round_sampler = None

    def _label_new_scans(self, scan_indices: list[int]) -> dict[int, _PseudoLabel]:
        """Return `_label_scans` by the aligned model, and add the scans to `aligned_probabilities`."""
        context = self.context
        if context.ensemble is None or self.state.uses_target_statistics:
            labels_by_scan = self._label_scans(self.aligned_teacher.model, scan_indices, average_flips=True)
        else:
            # The average over members replaces that over mirror images.
            labels_by_scan = self._label_scans(context.ensemble, scan_indices)
        # The target's statistics shrink masks if foreground is more common than at the source, so the masks with the
        # source's statistics are added.
        source_labels_by_scan = labels_by_scan
        if self.state.uses_target_statistics:
            source_labels_by_scan = self._label_scans(context.ensemble or context.initial_model, scan_indices)
        for index, (probabilities, region) in labels_by_scan.items():
            source_probabilities = source_labels_by_scan[index].probabilities
            expanded = pseudo_labels.expand_into_background(probabilities[None], source_probabilities[None])
            self.state.aligned_probabilities[index] = context.cache.store_tensor(to_slice_major(expanded[0] * region))
        return labels_by_scan

    def _label_scans(
        self, model: SegmentationModel, scan_indices: list[int], *, average_flips: bool = False
    ) -> dict[int, _PseudoLabel]:
        """Return the pseudo-label that `model`, with the selected translator, gives each scan, by scan index."""
        model = self._add_translator(model)
        # A 2D network's batches span scans. A 3D network's do not, so only one float32 output is held at a time.
        groups = [scan_indices] if model.spec.spatial_dims == 2 else [[index] for index in scan_indices]
        labels_by_scan = {}
        for group in groups:
            scans = [self.context.scans.scans[index] for index in group]
            outputs = model.infer_scans([scan.image for scan in scans], average_flips=average_flips)
            for index, scan, output in zip(group, scans, outputs, strict=True):
                labels_by_scan[index] = self._refine_probabilities(scan, output.probabilities)
        return labels_by_scan

    def _refine_probabilities(self, scan: Scan, probabilities: Tensor) -> _PseudoLabel:
        spec = self.context.spec
        region = torch.ones_like(probabilities, dtype=torch.bool)
        if scan.label is not None:
            masks = to_foreground_masks(scan.label[0], spec.class_count)
            probabilities = torch.where(scan.label == IGNORE_LABEL, probabilities, masks)
        elif self.whole_scans and scan.slice_count > 1:
            probabilities = smooth_across_slices(probabilities)
            labels = self.student.postprocess(ScanOutput(spec, probabilities=probabilities))
            radius = max(1, min(self.context.scans.patch_size[:2]) // 32)
            region = pseudo_labels.dilate_labels(labels, spec.class_count, radius)
        return _PseudoLabel(to_slice_major(probabilities.half()), to_slice_major(region))

    @torch.no_grad()
    def _sample_batch(self, rng: torch.Generator, step: int) -> Batch:
        context = self.context
        round_sampler = self._get_round_sampler()
        sampler = round_sampler.patches
        image, target = self._create_targets(rng, sampler, round_sampler.sample_indices(rng, self.batch_size))
        image, target = self.geometry(rng, image, target)
        image, target = crop_random_patches(rng, context.scans.patch_size, image, target)
        image = self.appearance(rng, image)
        batch = {}
        if not sampler.has_volumes:
            image, target = mix_boxes(rng, self.mixing, image, target)
            batch["counted"] = prepend_background(target).amax(1, keepdim=True) >= self.confidence
        batch["image"] = image
        batch["target"] = pseudo_labels.to_hard_masks(target).float()
        if context.auxiliary:
            batch["auxiliary"] = context.auxiliary.draw(rng, self.batch_size)[0]
        return batch

    def _get_round_sampler(self) -> _RoundSampler:
        if self._round_sampler is None:
            context = self.context
            # The translator and the teacher are given patches of the inference size; the student's are cut from those.
            scans = [context.scans.scans[index] for index in self.state.round_scans]
            patches = context.scans.replace(scans=scans, patch_size=context.inference_patch_size)
            self._round_sampler = _RoundSampler(patches, self.state.round_regions)
        return self._round_sampler

    def _create_targets(
        self, rng: torch.Generator, sampler: PatchSampler, indices: list[SliceIndex]
    ) -> tuple[Tensor, Tensor]:
        """Return translated patches, and a blend of the aligned, the round's and the current probabilities."""
        state = self.state
        aligned_maps = [state.aligned_probabilities[index] for index in state.round_scans]
        image, round_probabilities, region, aligned = sampler.get_patches(
            rng, indices, state.round_probabilities, state.round_regions, aligned_maps
        )
        image = self.result().translate(image)
        flip_dims = [axis + 2 for axis in self.context.spec.flip_axes]
        with autocast(image.device):
            current = foreground_probabilities(self.teacher(image.flip(flip_dims))).flip(flip_dims)
        confidence = state.class_confidence.to(image.device, non_blocking=True)
        spatial_ones = [1] * sampler.spatial_dims
        target = round_probabilities.lerp(aligned, confidence.view(-1, *spatial_ones)).lerp(current, 0.5) * region
        if self.hold_volume:
            target = pseudo_labels.constrain_area(target, *pseudo_labels.compute_area_bounds(aligned, confidence))
        has_label = torch.tensor([sampler.scans[index.scan_index].label is not None for index in indices])
        has_label = has_label.to(image.device, non_blocking=True).view(-1, 1, *spatial_ones)
        return image, torch.where(has_label, round_probabilities, target)

    def _compute_losses(self, batch: Batch) -> Losses:
        spec = self.context.spec
        network_logits = self.student.compute_network_logits(batch["image"])
        logits = to_exclusive_logits(network_logits, spec)
        losses = {"self_training": self.loss(logits, batch["target"], batch.get("counted"))}
        if spec.activation == "regions" and spec.class_count > 1:
            losses["covered_regions"] = self._compute_covered_region_loss(network_logits, batch)
        if "auxiliary" in batch:
            unadapted_model = self.context.initial_model.replace(translator=None)
            with torch.no_grad():
                target = foreground_probabilities(unadapted_model(batch["auxiliary"]))
            with evaluation_mode(self.student):  # other sites' images must not enter this site's statistics
                losses["replay"] = self.replay * self.loss(self.student(batch["auxiliary"]), target)
        return losses

    def _compute_covered_region_loss(self, network_logits: Tensor, batch: Batch) -> Tensor:
        """Keep the aligned model's regions where later ones cover them. A label says nothing about those voxels."""
        with torch.no_grad():
            target = self.aligned_teacher.model.compute_network_logits(batch["image"]).float().sigmoid()
        cross_entropy = F.binary_cross_entropy_with_logits(network_logits.float(), target, reduction="none")
        return (cross_entropy * find_covered_regions(batch["target"], self.context.spec)).sum(1).mean()

    def _update_teacher(self, rng: torch.Generator, step: int) -> None:
        self.teacher.update_ema(self.student, self.averaging)
