"""Labels whose classes overlap, as layers: a uint8 array (layers, *spatial) of class indices.

A voxel belongs to every class that any layer holds at its position. A label without overlaps needs one layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from clms_monai.errors import InputError
from clms_monai.io.label_maps import IGNORE_LABEL

# A class is nested in another if this fraction of it lies inside. Outlines drawn separately never agree exactly.
MIN_NESTED_FRACTION = 0.9


@dataclass(frozen=True)
class Overlap:
    """Two classes that share `voxel_count` voxels. If `is_nested`, the smaller lies inside the larger."""

    smaller_class: int
    larger_class: int
    voxel_count: int
    is_nested: bool


def find_nonzero_values(array: np.ndarray) -> list[int]:
    """Return the distinct non-zero values of an integer array of any shape, in ascending order."""
    flat = array.ravel("K")
    # Masks consist of long runs, so the first element of each run is a much smaller input for np.unique.
    run_values = np.append(flat[:1], flat[1:][flat[1:] != flat[:-1]])
    return np.unique(run_values[run_values != 0]).tolist()


def get_class_mask(layers: np.ndarray, class_index: int) -> np.ndarray:
    """Return the boolean mask (*spatial) of one class, or of `IGNORE_LABEL`."""
    if len(layers) == 1:
        return layers[0] == class_index
    return np.asarray((layers == class_index).any(axis=0))


def find_overlaps(layers: np.ndarray) -> list[Overlap]:
    """Return each pair of classes that share voxels which are not ignored."""
    if len(layers) == 1:
        return []
    columns = _get_foreground_columns(layers)
    sizes = np.bincount(columns.ravel(), minlength=256)
    pair_counts = np.zeros(256 * 256, np.int64)
    for first, second in combinations(columns, 2):
        is_shared = (first > 0) & (second > 0)
        pair_counts += np.bincount(first[is_shared].astype(np.intp) * 256 + second[is_shared], minlength=256 * 256)
    overlaps = []
    for pair_code in np.flatnonzero(pair_counts).tolist():
        smaller, larger = sorted(divmod(pair_code, 256), key=sizes.__getitem__)
        voxel_count = int(pair_counts[pair_code])
        is_nested = MIN_NESTED_FRACTION * sizes[smaller] <= voxel_count < MIN_NESTED_FRACTION * sizes[larger]
        overlaps.append(Overlap(smaller, larger, voxel_count, bool(is_nested)))
    return overlaps


def validate_nested(layers: np.ndarray, file_name: str, class_names: Sequence[str]) -> None:
    """Raise an InputError if two classes overlap without one lying inside the other."""
    names = dict(enumerate(class_names, start=1))
    for overlap in find_overlaps(layers):
        if overlap.is_nested:
            continue
        smaller = names.get(overlap.smaller_class, overlap.smaller_class)
        larger = names.get(overlap.larger_class, overlap.larger_class)
        raise InputError(
            f"{file_name}: the segments of the classes {smaller!r} and {larger!r} overlap in {overlap.voxel_count} "
            "voxels, and neither lies inside the other, so one label map cannot represent them. "
            "Remove the overlap, or merge or drop a segment with label_map."
        )


def flatten_layers(layers: np.ndarray) -> np.ndarray:
    """Return one label map (1, *spatial). A shared voxel gets its class with the fewest voxels, unless ignored."""
    if len(layers) == 1:
        return layers
    sizes = np.bincount(_get_foreground_columns(layers).ravel(), minlength=256)
    sizes[0] = layers.size + 1
    sizes[IGNORE_LABEL] = -1
    ranks = np.argsort(np.argsort(sizes, kind="stable")).astype(np.uint8)
    classes_by_rank = np.argsort(ranks).astype(np.uint8)
    return classes_by_rank[ranks[layers].min(axis=0, keepdims=True)]


def _get_foreground_columns(layers: np.ndarray) -> np.ndarray:
    """Return (layers, voxels) for the foreground that is not ignored, with each column sorted and deduplicated."""
    maximum = layers.max(axis=0)
    columns = np.sort(layers[:, (maximum > 0) & (maximum != IGNORE_LABEL)], axis=0)
    columns[1:][columns[1:] == columns[:-1]] = 0
    return columns
