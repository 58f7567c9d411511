import pytest
import torch

from clms_monai.models.activations import ScanOutput, find_covered_regions, get_primary_output
from clms_monai.models.spec import ModelSpec
from clms_monai.transforms.class_maps import to_label_map


def create_spec(activation, class_count=3, **changes):
    names = tuple("abc"[:class_count])
    return ModelSpec(
        spatial_dims=3, in_channels=1, class_names=names, activation=activation, patch_size=(4, 4, 4), **changes
    )


@pytest.mark.parametrize(
    "spec",
    [
        create_spec("softmax"),
        create_spec("sigmoid"),
        create_spec("sigmoid", 1),
        create_spec("regions"),
        create_spec("regions", region_order=(1, 0, 2)),
    ],
)
def test_probabilities_round_trip_through_logits(spec):
    torch.manual_seed(0)
    probabilities = ScanOutput(spec, logits=torch.randn(spec.out_channels, 4, 4, 4)).probabilities
    logits = ScanOutput(spec, probabilities=probabilities).logits
    torch.testing.assert_close(ScanOutput(spec, logits=logits).probabilities, probabilities)


def test_later_regions_overwrite_earlier_ones():
    """The channels are the tumour core, the whole tumour and the enhancing part, as in BraTS."""
    is_inside = torch.tensor([[0, 0, 1, 1], [0, 1, 1, 1], [0, 0, 0, 1]])
    output = ScanOutput(create_spec("regions", region_order=(1, 0, 2)), logits=(12.0 * is_inside - 6).view(3, 4, 1, 1))
    assert to_label_map(output.probabilities).flatten().tolist() == [0, 2, 1, 3]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits: logits,
        lambda logits: [logits, logits[..., ::2]],
        lambda logits: {"out": logits, "aux": -logits},
        lambda logits: torch.stack([logits, -logits], dim=1),
    ],
)
def test_primary_output_drops_deep_supervision(wrap):
    logits = torch.rand(2, 3, 4, 4)
    assert torch.equal(get_primary_output(wrap(logits), 4), logits)


def test_covered_regions_follow_the_painting_order():
    spec = ModelSpec(
        spatial_dims=2,
        in_channels=1,
        class_names=("core", "whole", "enhancing"),
        activation="regions",
        region_order=(1, 0, 2),
        patch_size=(1, 3),
    )
    masks = torch.eye(3).view(1, 3, 1, 3)
    assert find_covered_regions(masks, spec)[0, :, 0].tolist() == [[0, 0, 1], [1, 0, 1], [0, 0, 0]]
