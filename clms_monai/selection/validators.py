"""Validators score a model on fixed scans, with labels or without."""

import math
import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from clms_monai.data.scan import Scan
from clms_monai.io.label_maps import IGNORE_LABEL
from clms_monai.losses.dice import compute_dice
from clms_monai.models.model import SegmentationModel
from clms_monai.models.source_statistics import compute_class_fractions
from clms_monai.runtime.distributed import broadcast_object
from clms_monai.runtime.hashing import hash_weights
from clms_monai.selection.quality import PERTURBED_VIEW
from clms_monai.transforms.class_maps import to_foreground_masks, to_label_map

Scores = dict[str, float]  # named metrics; `score` is the one that ranks models

_MIN_DETECTED_SCORE = 0.25
# These two apply when the class sizes at the source are unknown.
_MAX_FOREGROUND_FRACTION = 0.6
_MIN_REFERENCE_STABILITY = 0.7


class Validator(Protocol):
    def score(self, model: SegmentationModel) -> Scores:
        """Return named metrics for `model`. A higher `score` is better."""


def compute_class_dice(reference: Tensor, prediction: Tensor, class_count: int, *, empty_value: float) -> Tensor:
    """Return the Dice (K,) of two label maps of one shape, without the voxels that `reference` marks as ignored."""
    is_counted = reference.flatten() != IGNORE_LABEL
    reference_masks = to_foreground_masks(reference.flatten(), class_count)
    predicted_masks = to_foreground_masks(prediction.flatten(), class_count) & is_counted
    return compute_dice(reference_masks, predicted_masks, dims=(1,), empty_value=empty_value)


class DiceValidator:
    """Scores a model by its mean Dice on labelled `scans`, on the network's grid."""

    def __init__(self, scans: Sequence[Scan]) -> None:
        self.scans = scans

    def score(self, model: SegmentationModel) -> Scores:
        return {"score": statistics.fmean(self._score_scan(model, scan) for scan in self.scans)}

    def _score_scan(self, model: SegmentationModel, scan: Scan) -> float:
        assert scan.label is not None
        prediction = model.postprocess(model.infer(scan.image))
        return float(compute_class_dice(scan.label, prediction, model.spec.class_count, empty_value=1.0).mean())


class _Measurement(NamedTuple):
    """One value (K,) for each class."""

    stability: Tensor
    fraction: Tensor


class StabilityValidator:
    """Scores a model without labels, by how stable its masks are and how plausible their size is.

    Stability is the Dice between the post-processed mask and the raw mask of a perturbed view. For a scan that has a
    label, the label replaces the post-processed mask.

    Args:
        initial_model: the unadapted model, which sets the reference where the source's class sizes are unknown.
        size_tolerance: a class whose size differs from the expected one by this factor keeps 1/e of its score.
    """

    def __init__(self, scans: Sequence[Scan], initial_model: SegmentationModel, *, size_tolerance: float) -> None:
        self.scans = scans
        self.initial_model = initial_model
        self.size_tolerance = size_tolerance
        self._measurements: dict[str, _Measurement] = {}

    def score(self, model: SegmentationModel) -> Scores:
        """Return means over classes. A model that loses one of several classes scores 0, regardless of the others."""
        measurement = self._measure_model(model)
        stability = float(measurement.stability[self._is_scored].mean())
        plausibility = float(self._compute_plausibility(measurement)[self._is_scored].mean())
        size_ratio = float(self._compute_size_ratio(measurement)[self._is_scored].mean())
        initial_scores = self._score_measurement(self._initial_measurement)
        was_detected = initial_scores > _MIN_DETECTED_SCORE
        is_lost = was_detected & (self._score_measurement(measurement) < initial_scores / 2)
        score = 0.0 if len(is_lost) > 1 and is_lost.any() else stability * plausibility
        return {"score": score, "stability": stability, "plausibility": plausibility, "size": size_ratio}

    def score_classes(self, model: SegmentationModel) -> Tensor:
        """Return the product of stability and plausibility for each class, (K,)."""
        return self._score_measurement(self._measure_model(model))

    def _score_measurement(self, measurement: _Measurement) -> Tensor:
        return measurement.stability * self._compute_plausibility(measurement)

    def _compute_plausibility(self, measurement: _Measurement) -> Tensor:
        log_ratio = self._compute_size_ratio(measurement).clamp(min=1e-6).log()
        # With the fourth power, ordinary differences between sites barely lower the score.
        relative_deviation = log_ratio.abs() / math.log(self.size_tolerance)
        return (-(relative_deviation**4)).exp()

    def _compute_size_ratio(self, measurement: _Measurement) -> Tensor:
        if self._expected_fractions is None:
            return (measurement.fraction < _MAX_FOREGROUND_FRACTION).float()
        return measurement.fraction / self._expected_fractions

    @cached_property
    def _initial_measurement(self) -> _Measurement:
        return self._measure_model(self.initial_model)

    @cached_property
    def _is_scored(self) -> Tensor:
        """The mask (K,) of scored classes. Those that a whole-body model never predicts may lie outside the scans."""
        is_detected = self._initial_measurement.fraction > 0
        if self.initial_model.spec.source_statistics.fractions is None and is_detected.any():
            return is_detected
        return torch.ones_like(is_detected)

    @cached_property
    def _expected_fractions(self) -> Tensor | None:
        """The source's class sizes; else those that the initial model finds, if its masks are stable."""
        if (fractions := self.initial_model.spec.source_statistics.fractions) is not None:
            return torch.tensor(fractions)
        initial = self._initial_measurement
        if initial.fraction.any() and initial.stability[self._is_scored].mean() > _MIN_REFERENCE_STABILITY:
            return initial.fraction.where(self._is_scored, 1.0)
        return None

    def _measure_model(self, model: SegmentationModel) -> _Measurement:
        weights_hash = hash_weights(model)  # the method and the selector often score the same weights
        if weights_hash not in self._measurements:
            self._measurements[weights_hash] = broadcast_object(self._run_model(model))
        return self._measurements[weights_hash]

    def _run_model(self, model: SegmentationModel) -> _Measurement:
        images = [scan.image for scan in self.scans]
        outputs = model.infer_scans(images, average_flips=False)
        perturbed_outputs = model.infer_scans(images, average_flips=False, view=PERTURBED_VIEW)
        class_count = model.spec.class_count
        stabilities = []
        fractions = []
        for scan, output, perturbed_output in zip(self.scans, outputs, perturbed_outputs, strict=True):
            labels = model.postprocess(output)
            # Hard labels, because training sharpens probabilities whether or not the masks improve.
            perturbed_labels = to_label_map(perturbed_output.probabilities)
            if scan.label is None:
                stabilities.append(compute_class_dice(labels, perturbed_labels, class_count, empty_value=0.0))
            else:
                stabilities.append(compute_class_dice(scan.label, perturbed_labels, class_count, empty_value=1.0))
            fractions.append(compute_class_fractions(labels, class_count))
        return _Measurement(torch.stack(stabilities).mean(0), torch.stack(fractions).mean(0))
