"""Conversion of a model's own probabilities to training targets. Batches are (B, K, rows, columns[, slices])."""

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from clms_monai.transforms.class_maps import prepend_background, to_foreground_masks

_MIN_SCORE = 0.5
_FULL_CONFIDENCE_SCORE = 0.9
_MAX_LOGIT_INCREASE = 3.0
_LOGIT_EPSILON = 1e-3


def to_hard_masks(probabilities: Tensor) -> Tensor:
    """Return masks in the shape of the foreground `probabilities`, True for each voxel's most probable class."""
    class_indices = prepend_background(probabilities).max(1).indices
    return to_foreground_masks(class_indices, probabilities.shape[1], dim=1)


def expand_into_background(probabilities: Tensor, other: Tensor) -> Tensor:
    """Raise each class's probability to that in `other`, except where another foreground class is most probable."""
    masks = to_hard_masks(probabilities)
    is_background = ~masks.any(1, keepdim=True)
    return probabilities.maximum(other * (masks | is_background))


def compute_logit_margins(probabilities: Tensor) -> Tensor:
    """Return each foreground class's logit minus the highest logit of any other class."""
    logits = prepend_background(probabilities.float()).clamp(min=1e-6).log()
    highest, second_highest = logits.topk(2, dim=1).values.chunk(2, dim=1)
    return (logits - torch.where(logits == highest, second_highest, highest))[:, 1:]


def compute_class_confidence(scores: Tensor) -> Tensor:
    """Map per-class label-free `scores` (K,) to confidence weights (K,) in [0.05, 1]."""
    return (scores.clamp(_MIN_SCORE, _FULL_CONFIDENCE_SCORE) / _FULL_CONFIDENCE_SCORE) ** 5


def compute_area_bounds(probabilities: Tensor, confidence: Tensor) -> tuple[Tensor, Tensor]:
    """Return the minimum and maximum area in pixels of each class in each slice, each (B, K[, slices]).

    A model outside its domain mostly under-segments, so both bounds are areas at thresholds of 0.5 or below, and
    the thresholds fall with the class's `confidence` (K,). A slice in which the model finds nothing may stay empty.
    """
    margins = _flatten_in_plane(compute_logit_margins(probabilities))
    confidence = confidence.view(-1, *[1] * (margins.ndim - 2))
    min_area = (margins > (0.5 * confidence**0.4).logit()).sum(-1)
    max_area = (margins > (0.5 * confidence).logit()).sum(-1)
    return min_area * (margins > 0).any(-1), max_area


def constrain_area(probabilities: Tensor, min_area: Tensor, max_area: Tensor) -> Tensor:
    """Shift the logits of each class in each slice by the minimum that puts its area within the bounds."""
    margins = _flatten_in_plane(compute_logit_margins(probabilities)).sort(descending=True).values
    # After this padding, margins[n] belongs to the last pixel of an area of n pixels, for any n from 0 to all + 1.
    margins = F.pad(F.pad(margins, (1, 0), value=torch.inf), (0, 1), value=-torch.inf)
    last_required = margins.gather(-1, min_area[..., None])[..., 0]
    first_excluded = margins.gather(-1, max_area[..., None] + 1)[..., 0]
    increase = (_LOGIT_EPSILON - last_required).clamp(0, _MAX_LOGIT_INCREASE)
    offsets = increase.minimum(-_LOGIT_EPSILON - first_excluded)
    offsets = torch.cat([torch.zeros_like(offsets[:, :1]), offsets], dim=1)
    odds = prepend_background(probabilities).clamp(min=1e-6) * offsets.exp()[:, :, None, None]
    return (odds / odds.sum(1, keepdim=True))[:, 1:]


def _flatten_in_plane(batch: Tensor) -> Tensor:
    """Reshape (B, K, rows, columns[, slices]) to (B, K[, slices], pixels)."""
    return batch.flatten(2, 3).movedim(2, -1)


def dilate_labels(labels: Tensor, class_count: int, radius: int) -> Tensor:
    """Return masks (K, rows, columns, slices) of `labels` (1, ...), dilated by `radius` pixels and by one slice."""
    masks = to_foreground_masks(labels[0], class_count).numpy()
    size = (1, 2 * radius + 1, 2 * radius + 1, 3)
    return torch.from_numpy(ndimage.maximum_filter(masks, size, mode="constant"))
