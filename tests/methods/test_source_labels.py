from itertools import product

import pytest
import torch
from torch import nn

from clms_monai import CLMS, Context, Generator, SegmentationModel
from clms_monai.data.sampler import PatchSampler
from clms_monai.data.scan import Scan
from tests.methods.factories import CPU


@pytest.mark.parametrize(("side", "expected_pass_count"), [(24, 2 * 4), (32, 2 * 4), (40, 8 * 2 * 4)])
def test_source_labels_are_reused_only_for_identical_patches(side, expected_pass_count):
    """Two slices with four flips can recur. A random crop of a larger slice cannot."""
    torch.manual_seed(0)
    convolution = nn.Conv2d(1, 1, 3, padding=1)
    network = nn.Sequential(convolution, nn.BatchNorm2d(1))
    model = SegmentationModel.from_module(
        network, spatial_dims=2, patch_size=(32, 32), class_names=["a"], flip_axes=(0, 1)
    )
    sampler = PatchSampler([Scan("a", torch.rand(1, side, side, 2))], patch_size=(32, 32), device=CPU)
    generators = {name: Generator(channels=1, widths=[4, 4]) for name in ("to_canonical", "to_target")}
    context = Context(initial_model=model, scans=sampler, auxiliary=sampler)
    (stage,) = CLMS(batch_size=4, patch_size=8, **generators).stages(context)
    batch_sizes = []
    with convolution.register_forward_pre_hook(lambda layer, inputs: batch_sizes.append(len(inputs[0]))):
        batches = [stage.sample(torch.Generator().manual_seed(seed), 0) for seed in range(8)]
    assert sum(batch_sizes) == expected_pass_count
    for batch, key in product(batches, ["whole", "auxiliary"]):
        torch.testing.assert_close(batch[f"{key}_labels"], convolution(batch[key]).sigmoid(), atol=0.01, rtol=0)
