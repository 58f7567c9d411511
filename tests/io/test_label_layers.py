import numpy as np
import pytest

from clms_monai.io.label_layers import Overlap, find_overlaps, flatten_layers
from clms_monai.io.label_maps import IGNORE_LABEL


def create_layers(*intervals):
    """Return one layer for each (class index, start, stop)."""
    layers = np.zeros((len(intervals), 40, 1), np.uint8)
    for layer, (class_index, start, stop) in zip(layers, intervals, strict=True):
        layer[start:stop] = class_index
    return layers


@pytest.mark.parametrize(
    ("start", "stop", "voxel_count", "is_nested"),
    [(5, 15, 10, True), (21, 31, 9, True), (25, 35, 5, False), (0, 29, 29, False)],
    ids=["inside", "protruding slightly", "half inside", "nearly identical"],
)
def test_overlap_is_nested_only_if_one_class_lies_inside_the_other(start, stop, voxel_count, is_nested):
    assert find_overlaps(create_layers((1, 0, 30), (2, start, stop))) == [Overlap(2, 1, voxel_count, is_nested)]


def test_segments_of_one_class_do_not_overlap():
    assert find_overlaps(create_layers((1, 0, 20), (1, 10, 30))) == []


def test_innermost_class_takes_precedence():
    flat = flatten_layers(create_layers((2, 0, 3), (3, 0, 1), (1, 0, 2)))
    assert flat[0, :4, 0].tolist() == [3, 1, 2, 0]


def test_ignore_label_takes_precedence():
    flat = flatten_layers(create_layers((1, 0, 2), (IGNORE_LABEL, 1, 40)))
    assert flat[0, :3, 0].tolist() == [1, IGNORE_LABEL, IGNORE_LABEL]
