import pytest
import torch
from monai.data import MetaTensor

from clms_monai import InputError
from clms_monai.transforms.tags import create_tag_masks


def get_tagged_slices(text, classes):
    masks = create_tag_masks(text, classes, MetaTensor(torch.zeros(1, 2, 2, 6)))
    return [mask[0, 0, 0].nonzero().flatten().tolist() for mask in masks]


@pytest.mark.parametrize(
    ("text", "expected"), [("1-3", [1, 2, 3]), ("1 \u2013 2, 5", [1, 2, 5]), ("4.0", [4]), ("None", []), ("", [])]
)
def test_single_class_needs_no_name(text, expected):
    assert get_tagged_slices(text, ["gland"]) == [expected]


def test_each_class_has_its_own_slices():
    assert get_tagged_slices("LV: 0 2; rv: 4-5;", ["rv", "lv"]) == [[4, 5], [0, 2]]


@pytest.mark.parametrize("text", ["rv: 6", "rv: 3-1", "rv: x", "1-2", "aorta: 1"])
def test_invalid_tags_are_rejected(text):
    with pytest.raises(InputError, match="the tags"):
        get_tagged_slices(text, ["rv", "lv"])
