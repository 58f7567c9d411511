"""Overlap, distance and size metrics of one case. docs/evaluation.md defines each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai.data import MetaTensor

from clms_monai.errors import InputError
from clms_monai.evaluation import voxels
from clms_monai.evaluation.surfaces import compute_surface_distances

# Headers store float32, so rounding can put a distance that equals the tolerance slightly above it.
_TOLERANCE_FACTOR = 1 + 1e-5


@dataclass(frozen=True, kw_only=True)
class VolumeMetrics:
    """Scores one predicted mask, 2D or 3D, against its label.

    Args:
        percentile: the percentile of the Hausdorff distance; 100 is the maximum.
        surface_tolerance_mm: the tolerance of the surface Dice.
        surface_tolerance_px: the tolerance for images whose spacing is unknown.

    Example:
        >>> label = torch.zeros(1, 8, 8, 8)
        >>> label[0, 4, 4, 2] = 1
        >>> VolumeMetrics()(label.roll(2, dims=3), label, spacing=(0.5, 0.5, 3))[1]["hd95_mm"]
        6.0
    """

    percentile: float = 95
    surface_tolerance_mm: float = 2
    surface_tolerance_px: float = 2

    def __post_init__(self) -> None:
        if not 0 < self.percentile <= 100:
            raise InputError(f"percentile must be above 0 and at most 100, got {self.percentile}.")
        if min(self.surface_tolerance_mm, self.surface_tolerance_px) < 0:
            raise InputError(
                "surface_tolerance_mm and surface_tolerance_px must not be negative, "
                f"got {self.surface_tolerance_mm} and {self.surface_tolerance_px}."
            )

    def __call__(
        self,
        prediction: torch.Tensor,
        label: torch.Tensor,
        *,
        values: Sequence[int] | None = None,
        spacing: Sequence[float] | None = None,
        probabilities: torch.Tensor | None = None,
        slice_axis: int = -1,
        ignore_value: int | None = None,
    ) -> dict[int, dict[str, float]]:
        """Score each class of one case on the device of `prediction`.

        Args:
            prediction: class indices (1, *spatial), or one-hot (1 + classes, *spatial) with the background first.
            label: in either form, on the same grid.
            values: the classes to score. Default: from 1 to the largest value in either mask.
            spacing: in mm. Default: from the affine of `label` if it is a MetaTensor, otherwise unknown.
            probabilities: (classes, *spatial) without the background, for AUPR.
            slice_axis: the spatial axis along which a volume is sliced for the 2D slice Dice.
            ignore_value: the value of the voxels of `label` that no metric counts.

        Returns:
            The metrics by name, for each of `values`.
        """
        predicted = _to_label_map(prediction, "prediction")
        expected = _to_label_map(label, "label").to(predicted.device)
        if predicted.shape != expected.shape:
            raise InputError(f"prediction has shape {tuple(predicted.shape)}, and label {tuple(expected.shape)}.")
        ignored = None
        if ignore_value is not None:
            ignored = voxels.select_value(expected, ignore_value)
            predicted = predicted.masked_fill(ignored, 0)
            expected = expected.masked_fill(ignored, 0)
        if values is None:
            max_value = max(1, len(prediction) - 1, len(label) - 1, int(predicted.max()), int(expected.max()))
            if max_value == 255:
                raise InputError(
                    "A mask holds 255. Pass values=[255] if it is the foreground of both masks, "
                    "or ignore_value=255 if it marks voxels that are not annotated."
                )
            values = [value for value in range(1, max_value + 1) if value != ignore_value]
        probabilities_shape = (max(values), *expected.shape)
        if probabilities is not None and tuple(probabilities.shape) != probabilities_shape:
            raise InputError(f"probabilities: expected shape {probabilities_shape}, got {tuple(probabilities.shape)}.")

        axis_steps = get_axis_steps(label, spacing)
        return {
            value: self.score_masks(
                voxels.select_value(predicted, value),
                voxels.select_value(expected, value),
                axis_steps=axis_steps,
                slice_axis=slice_axis,
                probability=None if probabilities is None else probabilities[value - 1],
                ignored=ignored,
            )
            for value in values
        }

    def score_masks(
        self,
        predicted: torch.Tensor,
        expected: torch.Tensor,
        *,
        axis_steps: torch.Tensor | None = None,
        slice_axis: int = -1,
        probability: torch.Tensor | None = None,
        ignored: torch.Tensor | None = None,
    ) -> dict[str, float]:
        """Return the metrics of one class by name.

        Args:
            predicted: boolean, (*spatial).
            expected: the label's mask, boolean, (*spatial), on the same device.
            axis_steps: from `get_axis_steps`; None if the spacing is unknown.
            slice_axis: the spatial axis along which a volume is sliced for the 2D slice Dice.
            probability: (*spatial), for AUPR.
            ignored: boolean, (*spatial): the voxels that no metric counts.
        """
        shape = expected.shape
        voxel_count = shape.numel()
        if ignored is not None:
            predicted = predicted & ~ignored
            expected = expected & ~ignored
            voxel_count -= voxels.count_voxels(ignored)
        aupr = math.nan if probability is None else compute_average_precision(probability, expected, ignored)

        # The edge of the box counts as background, so ignored voxels next to the masks must stay inside it.
        box = voxels.compute_bounding_box(voxels.unite_masks(predicted, expected), margin=0 if ignored is None else 1)
        predicted = predicted[box]
        expected = expected[box]
        intersection = voxels.intersect_masks(predicted, expected)
        predicted_count = voxels.count_voxels(predicted)
        expected_count = voxels.count_voxels(expected)
        intersection_count = voxels.count_voxels(intersection)
        union_count = predicted_count + expected_count - intersection_count
        scores = {
            "dice": _divide_or_default(2 * intersection_count, predicted_count + expected_count, default=1.0),
            "iou": _divide_or_default(intersection_count, union_count, default=1.0),
            "sensitivity": _divide_or_default(intersection_count, expected_count),
            "specificity": _divide_or_default(voxel_count - union_count, voxel_count - expected_count),
            "aupr": aupr,
        }

        unit = "px" if axis_steps is None else "mm"
        if predicted_count and expected_count:
            cropped_ignored = None if ignored is None else ignored[box]
            distances = _compute_distances(predicted, expected, cropped_ignored, shape, axis_steps)
            surface_scores = self._summarise_distances(distances, unit)
        elif union_count:
            surface_scores = (math.inf, math.inf, 0.0)
        else:
            surface_scores = (math.nan, math.nan, 1.0)
        surface_names = (f"asd_{unit}", f"hd{self.percentile:g}_{unit}", "surface_dice")
        scores.update(zip(surface_names, surface_scores, strict=True))
        if expected.ndim == 3:
            scores["slice_dice_2d"] = _compute_slice_dice(predicted, expected, intersection, slice_axis % 3)
        return scores | _compute_sizes(predicted_count, expected_count, expected.ndim, axis_steps)

    def _summarise_distances(self, directed_distances: list[np.ndarray], unit: str) -> tuple[float, float, float]:
        """Return the average surface distance, the Hausdorff distance and the surface Dice."""
        if not directed_distances:  # ignored voxels enclose a mask, so it has no known surface
            return math.nan, math.nan, math.nan
        tolerance = self.surface_tolerance_mm if unit == "mm" else self.surface_tolerance_px
        pooled = np.concatenate(directed_distances)
        hausdorff = max(np.percentile(distances, self.percentile) for distances in directed_distances)
        return float(pooled.mean()), float(hausdorff), float(np.mean(pooled <= tolerance * _TOLERANCE_FACTOR))


def compute_average_precision(
    probability: torch.Tensor, expected: torch.Tensor, ignored: torch.Tensor | None = None
) -> float:
    """Return the area under the precision-recall step function; NaN if `expected` is empty. All are (*spatial)."""
    scores = _to_plain_tensor(probability).float().cpu().numpy()
    is_positive = expected.cpu().numpy()
    if ignored is not None:
        is_counted = ~ignored.cpu().numpy()
        scores = scores[is_counted]
        is_positive = is_positive[is_counted]
    if np.isnan(scores).any():
        raise InputError("probabilities: expected finite values, got NaN.")
    positive_scores = np.sort(scores[is_positive])
    if len(positive_scores) == 0:
        return math.nan
    # A voxel that scores below every positive voxel affects no precision value, so it need not be sorted.
    candidate_scores = np.sort(scores[scores >= positive_scores[0]])
    true_positive_counts = len(positive_scores) - np.searchsorted(positive_scores, positive_scores)
    predicted_counts = len(candidate_scores) - np.searchsorted(candidate_scores, positive_scores)
    return float(np.mean(true_positive_counts / predicted_counts))


def get_axis_steps(image: torch.Tensor, spacing: Sequence[float] | None = None) -> torch.Tensor | None:
    """Return a matrix whose row i is the displacement in mm of one voxel along axis i; None if that is unknown.

    Args:
        image: (channels, *spatial). A MetaTensor supplies its affine.
        spacing: in mm. It takes precedence over the affine.
    """
    spatial_dims = image.ndim - 1
    if spacing is not None:
        if len(spacing) != spatial_dims or not all(0 < step < math.inf for step in spacing):
            raise InputError(f"spacing: expected {spatial_dims} positive numbers, got {spacing}.")
        return torch.tensor([float(step) for step in spacing], dtype=torch.float64).diag()
    if isinstance(image, MetaTensor) and image.meta.get("spacing_known", True):
        return image.affine[:-1, :spatial_dims].T.double().cpu()
    return None


def _to_plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.as_tensor() if isinstance(tensor, MetaTensor) else torch.as_tensor(tensor)).detach()


def _to_label_map(mask: torch.Tensor, name: str) -> torch.Tensor:
    """Convert class indices (1, *spatial) or a one-hot mask to class indices (*spatial)."""
    mask = _to_plain_tensor(mask)
    if mask.ndim not in (3, 4):
        raise InputError(
            f"{name}: expected one channel-first 2D or 3D case (see decollate_batch), got shape {tuple(mask.shape)}."
        )
    if mask.is_floating_point() and not torch.equal(mask, mask.round()):
        raise InputError(f"{name}: has values that are not integers. Apply a threshold first.")
    if len(mask) == 1:
        return mask[0].view(torch.uint8) if mask.dtype == torch.bool else mask[0]
    if not bool((mask.sum(0) == 1).all()):
        raise InputError(f"{name}: has {len(mask)} channels, but is not one-hot with a background channel.")
    return mask.to(torch.uint8).argmax(0)


def _divide_or_default(numerator: float, denominator: float, default: float = math.nan) -> float:
    return numerator / denominator if denominator else default


def _compute_distances(
    predicted: torch.Tensor,
    expected: torch.Tensor,
    ignored: torch.Tensor | None,
    full_shape: torch.Size,
    axis_steps: torch.Tensor | None,
) -> list[np.ndarray]:
    """Return the surface distances in both directions, for masks that were cropped from `full_shape`."""
    if axis_steps is None:
        axis_steps = torch.eye(expected.ndim, dtype=torch.float64)
    # NIfTI arrays are column-major. Ordering the axes by stride avoids a slow transposing copy.
    axes = sorted(range(expected.ndim), key=expected.stride().__getitem__, reverse=True)
    singleton_axes = []
    if len(full_shape) == 3 and 1 in full_shape:  # every voxel of a single slice would otherwise be on the surface
        singleton_axes = [full_shape.index(1)]
        axes.remove(singleton_axes[0])

    def reorder_axes(mask: torch.Tensor) -> torch.Tensor:
        mask = mask.permute(*singleton_axes, *axes)
        return mask[0] if singleton_axes else mask

    ignored = None if ignored is None else reorder_axes(ignored)
    distances = compute_surface_distances(reorder_axes(predicted), reorder_axes(expected), axis_steps[axes], ignored)
    return [directed.cpu().numpy() for directed in distances]


def _compute_slice_dice(
    predicted: torch.Tensor, expected: torch.Tensor, intersection: torch.Tensor, axis: int
) -> float:
    """Return the mean Dice of the slices along `axis` in which `expected` has foreground."""
    box = voxels.compute_bounding_box(expected)
    slice_range = (*[slice(None)] * axis, box[axis])
    predicted_counts = voxels.count_voxels_per_slice(predicted[slice_range], axis)
    expected_counts = voxels.count_voxels_per_slice(expected[box], axis)
    intersection_counts = voxels.count_voxels_per_slice(intersection[box], axis)
    has_foreground = expected_counts > 0
    if not has_foreground.any():
        return math.nan
    total_counts = predicted_counts + expected_counts
    return float(np.mean(2 * intersection_counts[has_foreground] / total_counts[has_foreground]))


def _compute_sizes(
    predicted_count: int, expected_count: int, spatial_dims: int, axis_steps: torch.Tensor | None
) -> dict[str, float]:
    quantity = "volume" if spatial_dims == 3 else "area"
    unit = "px"
    voxel_size = 1.0
    if axis_steps is not None:
        unit = "ml" if spatial_dims == 3 else "mm2"
        voxel_size = math.sqrt(torch.det(axis_steps @ axis_steps.T))
        if unit == "ml":
            voxel_size /= 1000
    return {
        f"{quantity}_{unit}": predicted_count * voxel_size,
        f"label_{quantity}_{unit}": expected_count * voxel_size,
        f"{quantity}_error_{unit}": (predicted_count - expected_count) * voxel_size,
        f"{quantity}_abs_error_percent": _divide_or_default(
            100 * abs(predicted_count - expected_count), expected_count
        ),
    }
