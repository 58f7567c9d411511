"""Converting probabilities to a label map, and filtering its connected components."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform, generate_spatial_bounding_box
from scipy import ndimage
from torch import Tensor

from clms_monai.transforms.class_maps import to_label_map


def smooth_across_slices(probabilities: Tensor) -> Tensor:
    """Mix a fifth of each neighbouring slice into `probabilities` (K, rows, columns, slices)."""
    slices = probabilities.movedim(-1, 0)
    padded = torch.cat([slices[:1], slices, slices[-1:]])
    return (0.6 * slices + 0.2 * (padded[:-2] + padded[2:])).movedim(0, -1)


class SmoothSlicesd(MapTransform):
    """Apply `smooth_across_slices` to probabilities (K, rows, columns, slices). It must precede `RestoreGridd`."""

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            result[key] = smooth_across_slices(result[key])
        return result


class MostLikelyClassd(MapTransform):
    """Replace foreground probabilities (K, ...) by a label map (1, ...). They are kept as `probabilities`."""

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            result["probabilities"] = result[key]
            result[key] = to_label_map(result[key])[None]
        return result


class KeepMainComponentd(MapTransform):
    """Keep one connected component of each class: the one with the largest sum of squared log-odds.

    That is the largest component, unless a smaller one is much more certain.

    Args:
        keys: label maps of shape (1, *spatial). `data["probabilities"]` has shape (K, *spatial).
        allow_missing_keys: skip keys that `data` lacks.
        applied_labels: the class values (1 to K) to filter. Default: all.
    """

    def __init__(
        self, keys: KeysCollection, allow_missing_keys: bool = False, *, applied_labels: Sequence[int] | None = None
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.applied_labels = applied_labels

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            result[key] = result[key].clone()
            label_map = result[key].numpy()
            starts, stops = generate_spatial_bounding_box(label_map, allow_smaller=True)
            foreground_box = (slice(None), *map(slice, starts, stops, strict=True))
            labels = label_map[foreground_box][0]
            probabilities = data["probabilities"][foreground_box]
            boxes = ndimage.find_objects(labels) if labels.size else []
            for value, box in enumerate(boxes, start=1):
                if box and (self.applied_labels is None or value in self.applied_labels):
                    components, _ = ndimage.label(labels[box] == value)
                    squared_log_odds = probabilities[value - 1][box].logit(1e-4).square().numpy()
                    main_component = 1 + np.bincount(components.ravel(), squared_log_odds.ravel())[1:].argmax()
                    labels[box][(components > 0) & (components != main_component)] = 0
        return result
