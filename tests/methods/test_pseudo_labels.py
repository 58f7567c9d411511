import pytest
import torch

from clms_monai.methods import pseudo_labels
from clms_monai.transforms.class_maps import foreground_probabilities


@pytest.mark.parametrize("slice_shape", [(), (3,)])
@pytest.mark.parametrize("seed", range(3))
def test_constrain_area_clamps_each_slices_area_to_its_bounds(seed, slice_shape):
    torch.manual_seed(seed)
    logits = 0.5 * torch.randn(6, 1, 20, 20, *slice_shape) + torch.randn(6, 1, 1, 1, *slice_shape)
    probabilities = logits.sigmoid()
    min_area, max_area = torch.randint(0, 400, (2, 6, 1, *slice_shape)).sort(0).values
    constrained = pseudo_labels.constrain_area(probabilities, min_area, max_area)
    expected_area = pseudo_labels.to_hard_masks(probabilities).sum((2, 3)).clamp(min_area, max_area)
    assert (pseudo_labels.to_hard_masks(constrained).sum((2, 3)) - expected_area).abs().max() <= 2


@pytest.mark.parametrize(("score", "expected"), [(0.83, [[2, 0], [3, 2]]), (0.5, [[3, 0], [4, 2]])])
def test_area_bounds_grow_as_confidence_falls_and_allow_an_empty_slice(score, expected):
    probabilities = torch.tensor([[0.9, 0.45, 0.35, 0.1], [0.45, 0.45, 0.0, 0.0]]).view(2, 1, 1, 4)
    confidence = pseudo_labels.compute_class_confidence(torch.tensor([score]))
    bounds = pseudo_labels.compute_area_bounds(probabilities, confidence)
    assert [bound.flatten().tolist() for bound in bounds] == expected


def test_logit_margin_is_over_the_highest_other_class():
    probabilities = foreground_probabilities(torch.tensor([0.0, 3.0, 1.0]).view(1, 3, 1, 1))
    assert pseudo_labels.compute_logit_margins(probabilities).flatten().tolist() == pytest.approx([2, -2], abs=1e-5)


def test_expansion_does_not_overwrite_another_class():
    probabilities = torch.tensor([[0.7, 0.7, 0.1], [0.1, 0.1, 0.1]]).view(1, 2, 1, 3)
    other = torch.tensor([[0.9, 0.0, 0.0], [0.0, 0.9, 0.9]]).view(1, 2, 1, 3)
    expanded = pseudo_labels.expand_into_background(probabilities, other)
    torch.testing.assert_close(expanded[0, :, 0], torch.tensor([[0.9, 0.7, 0.1], [0.1, 0.1, 0.9]]))


def test_dilation_extends_by_the_radius_and_one_slice():
    labels = torch.zeros(1, 9, 9, 5)
    labels[0, 4, 4, 2] = 1
    labels[0, 0, 0, 0] = 2
    expected = torch.zeros(2, 9, 9, 5, dtype=torch.bool)
    expected[0, 2:7, 2:7, 1:4] = True
    expected[1, :3, :3, :2] = True
    assert torch.equal(pseudo_labels.dilate_labels(labels, 2, 2), expected)
