import copy

import pytest
import torch
from torch import nn

from clms_monai.networks.norms import evaluation_mode, match_batch_norm, reestimate_batch_norm


@pytest.mark.parametrize(("blend", "expected"), [(1.0, [2, 2]), (0.5, [1, 1.5])])
def test_statistics_are_pooled_over_batches(blend, expected):
    norm = nn.BatchNorm1d(1)
    reestimate_batch_norm(norm, [torch.zeros(2, 1), torch.full((4, 1), 3.0)], blend=blend)
    assert [norm.running_mean.item(), norm.running_var.item()] == pytest.approx(expected)


def test_evaluation_mode_restores_each_layer():
    network = nn.Sequential(nn.Dropout(), nn.Dropout().eval())
    with evaluation_mode(network):
        assert not network[0].training
    assert [layer.training for layer in network] == [True, False]


@pytest.mark.parametrize(("scale", "offset"), [(1.0, 0.0), (3.0, -2.0), (0.2, 5.0)])
def test_matched_batch_norm_absorbs_an_affine_change_of_the_input(scale, offset):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 3, 1), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2))
    for norm in (network[1], network[4]):
        norm.running_mean.normal_(0, 0.2)
        norm.running_var.uniform_(0.5, 2)
    translator = nn.Conv2d(1, 1, 1)
    nn.init.constant_(translator.weight, scale)
    nn.init.constant_(translator.bias, offset)
    teacher, student = nn.Sequential(translator, network).eval(), copy.deepcopy(network)
    batches = list(torch.randn(3, 4, 1, 8, 8))
    match_batch_norm(student, teacher, batches)
    torch.testing.assert_close(student(batches[0]), teacher(batches[0]), atol=0.02, rtol=0.02)
