"""CLMS against the plain transcription of the paper."""

import pytest
import torch

from benchmarks import plain_clms
from clms_monai import CLMS, DeepLabV2, Generator
from clms_monai.acceleration import accelerate
from clms_monai.data.cache import TensorCache
from clms_monai.engine.updates import apply_update
from clms_monai.methods.source_labels import SourceLabels
from clms_monai.networks.norms import reestimate_batch_norm
from clms_monai.runtime.devices import move_to_device
from tests.methods.factories import CPU, create_model

STEM_LAYER_COUNT = 3
FULL_BLOCK_COUNTS = (3, 4, 23, 3)
# These include every layer that style alignment reads, and every stride and dilation.
REDUCED_BLOCK_COUNTS = (3, 2, 2, 1)


def copy_weights_into(reference, module):
    """Both modules list their tensors in the same order."""
    module.load_state_dict(dict(zip(module.state_dict(), reference.state_dict().values(), strict=True)))
    return move_to_device(module, CPU)


def create_networks(block_counts):
    """Return the baseline's DeepLab and an uninitialised one of the package, with `block_counts` in their stages."""
    baseline_network = plain_clms.DeepLabV2()
    with torch.device("meta"):
        network = DeepLabV2()
    layers = list(baseline_network.backbone[:STEM_LAYER_COUNT])
    start = STEM_LAYER_COUNT
    for stage, block_count in zip(network.backbone.get_stages(), block_counts, strict=True):
        layers += baseline_network.backbone[start : start + block_count]
        start += len(stage)
        del stage[block_count:]
    baseline_network.backbone = torch.nn.Sequential(*layers)
    return baseline_network, network.to_empty(device=CPU)


@pytest.mark.parametrize(
    ("block_counts", "widths", "side", "is_greyscale", "tolerance"),
    [
        (REDUCED_BLOCK_COUNTS, (8, 16, 16, 16), 64, False, 1e-3),
        (REDUCED_BLOCK_COUNTS, (8, 16, 16, 16), 64, True, 1e-3),
        pytest.param(FULL_BLOCK_COUNTS, (8, 16, 16, 16), 64, False, 1e-3, marks=pytest.mark.slow),
        pytest.param(FULL_BLOCK_COUNTS, (8, 16, 16, 16), 64, True, 1e-3, marks=pytest.mark.slow),
        # Adam's first steps are as large for a gradient that is only rounding, and these generators have many.
        pytest.param(FULL_BLOCK_COUNTS, (64, 128, 256, 512, 512, 512, 512), 128, False, 1e-2, marks=pytest.mark.slow),
    ],
)
def test_first_three_iterations_match_the_baseline(monkeypatch, block_counts, widths, side, is_greyscale, tolerance):
    monkeypatch.setattr("clms_monai.runtime.devices.has_native_bfloat16", lambda device: False)
    torch.manual_seed(0)
    source, network = create_networks(block_counts)
    # Small residual scales, as in a trained network; otherwise rounding errors grow from block to block.
    for block in source.backbone[STEM_LAYER_COUNT:]:
        torch.nn.init.uniform_(block.body[-1][1].weight, 0.05, 0.15)
    reestimate_batch_norm(source, [torch.rand(4, 3, side, side) * 2 - 1])
    baseline = plain_clms.PlainCLMS(source, plain_clms.Generator(widths), plain_clms.Generator(widths))
    method = CLMS(
        to_canonical=copy_weights_into(baseline.to_canonical, Generator(widths=widths)),
        to_target=copy_weights_into(baseline.to_target, Generator(widths=widths)),
    )
    model = create_model(network=copy_weights_into(source, network))
    updates = method.create_updates(model, chunk=None if is_greyscale else 1)
    channel_count = 1 if is_greyscale else 3

    for _ in range(3):
        batch = {name: torch.rand(2, channel_count, side, side) * 2 - 1 for name in ("patch", "whole", "auxiliary")}
        expected = baseline.step(*(images.expand(-1, 3, -1, -1) for images in batch.values()))
        for name in ("whole", "auxiliary"):
            batch[f"{name}_labels"] = SourceLabels(method.source, TensorCache())(batch[name], ["first", "second"])
        with accelerate(method):
            losses = [float(sum(apply_update(update, batch, device=CPU).values())) for update in updates]
        assert losses == pytest.approx(list(expected.values()), rel=tolerance)
