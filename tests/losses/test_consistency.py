from math import log

import pytest
import torch
from monai.data import MetaTensor
from monai.losses import DiceCELoss
from monai.networks import one_hot
from torch.testing import assert_close

from clms_monai import ConsistencyLoss, InputError


@pytest.fixture(params=[(6, 5), (6, 5, 3)], ids=["2d", "3d"])
def spatial_shape(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize(("dice", "expected"), [(1, log(2) + 0.5), (0, log(2))])
def test_loss_is_cross_entropy_plus_dice(create_logits, dice, expected):
    target = torch.tensor([[[[1.0, 0.0]]]])
    assert ConsistencyLoss(dice=dice)(create_logits([0.5, 0.5]), target) == pytest.approx(expected, abs=1e-5)


def test_two_softmax_channels_equal_one_sigmoid_channel(spatial_shape):
    logits = torch.randn(2, 1, *spatial_shape)
    target = torch.rand(2, 1, *spatial_shape)
    softmax_logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    assert_close(ConsistencyLoss()(softmax_logits, target), ConsistencyLoss()(logits, target))


@pytest.mark.parametrize("channel_count", [2, 4])
def test_every_target_format_matches_monai(spatial_shape, channel_count):
    logits = torch.randn(2, channel_count, *spatial_shape)
    labels = torch.randint(channel_count, (2, 1, *spatial_shape))
    masks = one_hot(labels, channel_count)
    expected = DiceCELoss(include_background=False, softmax=True)(logits, masks)
    for target in [labels, labels.byte(), MetaTensor(labels.float()), masks, masks[:, 1:], masks[:, 1:].bool()]:
        assert_close(ConsistencyLoss()(logits, target), expected)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_voxels_labelled_255_are_treated_as_absent(spatial_shape, channel_count):
    logits = torch.randn(2, channel_count, *spatial_shape)
    labels = torch.randint(2, (2, 1, *spatial_shape), dtype=torch.uint8)
    labels[:, :, 4:] = 255
    assert_close(ConsistencyLoss()(logits, labels), ConsistencyLoss()(logits[:, :, :4], labels[:, :, :4]))


def test_fully_ignored_target_has_zero_loss():
    assert ConsistencyLoss()(torch.ones(1, 3, 2, 2), torch.full((1, 1, 2, 2), 255)) == 0


def test_uncounted_voxels_add_to_neither_term(create_logits):
    target = torch.ones(1, 1, 1, 2)
    counted = torch.tensor([[[[True, False]]]])
    loss = ConsistencyLoss()(create_logits([0.5, 0.01]), target, counted)
    assert loss == pytest.approx(log(2) / 2 + 1 / 3, abs=1e-5)


@pytest.mark.parametrize("shape", [(1, 5, 2, 2), (1, 2, 2), (1, 1, 2, 3)])
def test_target_of_wrong_shape_is_rejected(shape):
    with pytest.raises(InputError, match="does not match logits"):
        ConsistencyLoss()(torch.zeros(1, 3, 2, 2), torch.zeros(shape))


def test_label_outside_the_classes_is_rejected():
    with pytest.raises(InputError, match="Expected 0 to 2"):
        ConsistencyLoss()(torch.zeros(1, 3, 2, 2), torch.full((1, 1, 2, 2), 3))
