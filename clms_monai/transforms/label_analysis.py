"""Properties of training labels that determine which flips and component filters are safe."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import ndimage
from torch import Tensor

COLUMN_AXIS = 1

_MIN_OFFSET = 1.0  # in standard deviations of a class's voxel coordinates
_MIN_SCAN_FRACTION = 0.75
_MIN_MAIN_COMPONENT_FRACTION = 0.98
_LATERALITY_PATTERN = re.compile(r"(?<![a-z])(left|right|l|r|lt|rt)(?![a-z])")


@dataclass(frozen=True)
class LabelProperties:
    """The result of `analyse_labels`.

    Attributes:
        asymmetric_axes: the in-plane axes (0 for rows, 1 for columns) along which position may identify a class.
        connected_classes: the values of the classes that are one connected component in every label.
    """

    asymmetric_axes: frozenset[int]
    connected_classes: tuple[int, ...]


def analyse_labels(labels: Iterable[Tensor], class_names: Sequence[str]) -> LabelProperties:
    """Measure the position and connectivity of each class.

    An axis is asymmetric if a class lies on the same side of the image centre, or of another class, in most labels.
    The first rule covers a class whose mirror image is background, such as one kidney; the second covers pairs in an
    off-centre field of view. The column axis is also asymmetric if a class name states a side.

    Args:
        labels: integer tensors of shape (1, rows, columns, slices). Values that are not classes are ignored.
        class_names: the names of the values 1, 2, 3…
    """
    class_values = range(1, len(class_names) + 1)
    disconnected_classes = set()
    # Per scan, the (row, column) offset of a class from the image centre (value 0) or from another class.
    offsets: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)
    for label in labels:
        array = label[0].cpu().numpy()
        moments = {0: ((np.array(array.shape[:2]) - 1) / 2, np.zeros(2))}
        for value, box in zip(class_values, ndimage.find_objects(array, len(class_names)), strict=True):
            if box is None:
                continue
            mask = array[box] == value
            centroid, variance = _compute_moments(mask)
            moments[value] = (centroid + np.array([box[0].start, box[1].start]), variance)
            if not _is_connected(mask):
                disconnected_classes.add(value)
        for first, second in combinations(moments, 2):
            first_centroid, first_variance = moments[first]
            second_centroid, second_variance = moments[second]
            deviation = np.sqrt(np.maximum(first_variance + second_variance, 1))
            offsets[first, second].append((second_centroid - first_centroid) / deviation)

    asymmetric_axes = set()
    for pair_offsets in map(np.array, offsets.values()):
        fractions = np.maximum((pair_offsets > _MIN_OFFSET).mean(0), (pair_offsets < -_MIN_OFFSET).mean(0))
        asymmetric_axes.update(np.flatnonzero(fractions >= _MIN_SCAN_FRACTION).tolist())
    if any(has_laterality(name) for name in class_names):
        asymmetric_axes.add(COLUMN_AXIS)
    connected_classes = tuple(value for value in class_values if value not in disconnected_classes)
    return LabelProperties(frozenset(asymmetric_axes), connected_classes)


def _compute_moments(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance, each (2,), of the row and column indices of a (rows, columns, slices) mask."""
    means = []
    variances = []
    for voxel_counts in (mask.sum((1, 2)), mask.sum((0, 2))):
        indices = np.arange(len(voxel_counts))
        means.append(np.average(indices, weights=voxel_counts))
        variances.append(np.average((indices - means[-1]) ** 2, weights=voxel_counts))
    return np.array(means), np.array(variances)


def _is_connected(mask: np.ndarray) -> bool:
    """Use face connectivity, as `KeepMainComponentd` does, and tolerate a few disconnected voxels."""
    components, _ = ndimage.label(mask)
    sizes = np.bincount(components[mask])
    return bool(sizes.max() >= _MIN_MAIN_COMPONENT_FRACTION * sizes.sum())


def has_laterality(class_name: str) -> bool:
    """Return whether `class_name` contains `left`, `right` or an abbreviation of either as a word."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", class_name)
    return bool(_LATERALITY_PATTERN.search(words.lower()))
