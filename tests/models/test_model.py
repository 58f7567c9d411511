import copy

import pytest
import torch
from monai.inferers import SimpleInferer, SliceInferer, SlidingWindowInferer

from clms_monai import InputError, SegmentationModel, ToneTranslator
from clms_monai.models.intensity import IDENTITY, IntensityScale


def create_threshold_model(spatial_dims, **options):
    """A model that marks the voxels above 0.5."""
    network = getattr(torch.nn, f"Conv{spatial_dims}d")(1, 1, 1)
    network.weight.data.fill_(10)
    network.bias.data.fill_(-5)
    patch_size = (8, 8, 4)[:spatial_dims]
    return SegmentationModel.from_module(
        network, spatial_dims=spatial_dims, patch_size=patch_size, class_names=["bright"], **options
    )


def create_image(*shape):
    return torch.randint(2, (1, *shape), generator=torch.Generator().manual_seed(0)).float()


@pytest.mark.parametrize(("spatial_dims", "shape"), [(2, (13, 5)), (2, (13, 9, 11)), (3, (13, 5, 7))])
def test_predict_returns_labels_on_the_grid_of_the_image(spatial_dims, shape):
    image = create_image(*shape)
    assert torch.equal(create_threshold_model(spatial_dims).predict(image), image.byte())


@pytest.mark.parametrize(
    ("spatial_dims", "inferer"),
    [
        (2, SimpleInferer()),
        (2, SlidingWindowInferer((4, 4))),
        (2, SliceInferer(spatial_dim=0, roi_size=(4, 4))),
        (3, SimpleInferer()),
        (3, SlidingWindowInferer((4, 4, 4), mode="gaussian")),
    ],
)
def test_predict_takes_any_monai_inferer(spatial_dims, inferer):
    image = create_image(7, 9, 6)
    assert torch.equal(create_threshold_model(spatial_dims, inferer=inferer).predict(image), image.byte())


@pytest.mark.parametrize(("out_channels", "activation"), [(3, "softmax"), (2, "sigmoid")])
def test_from_module_infers_the_activation_and_the_channels(out_channels, activation):
    network = torch.nn.Conv2d(4, out_channels, 1)
    spec = SegmentationModel.from_module(network, spatial_dims=2, patch_size=(4, 4), class_names=["a", "b"]).spec
    assert (spec.activation, spec.in_channels) == (activation, 4)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (torch.nn.Conv2d(1, 5, 1), "needs 2 output channels, but Conv2d returns 5"),
        (torch.nn.Conv2d(1, 2, 3), "Conv2d must return logits of the size of its input"),
        (torch.nn.Conv3d(2, 2, 1), "Conv3d fails on an input of shape"),
        (torch.nn.Linear(4, 4), "Linear has no convolution"),
    ],
)
def test_from_module_rejects_a_network_by_name(network, message):
    with pytest.raises(InputError, match=message):
        SegmentationModel.from_module(network, spatial_dims=2, patch_size=(4, 4), class_names=["a"])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.zeros(8, 8, 4), "channel-first image with 1 channel"),
        (torch.zeros(1, 1, 8, 8, 4), r"shape \(C, \*spatial\)"),
        (torch.zeros(1, 8, 8), "network takes volumes"),
        (torch.full((1, 8, 8, 4), torch.nan), "NaN"),
    ],
)
def test_predict_rejects_an_unusable_image(image, message):
    with pytest.raises(InputError, match=message):
        create_threshold_model(3).predict(image)


def test_predict_leaves_the_training_mode_unchanged():
    model = create_threshold_model(2)
    model.network.train()
    model.predict(create_image(8, 8))
    assert model.network.training


def test_deep_copy_shares_transforms_but_not_weights():
    model = create_threshold_model(2)
    duplicate = copy.deepcopy(model)
    assert duplicate.preprocessing is model.preprocessing
    assert duplicate.network.weight is not model.network.weight


def test_rescaled_model_computes_the_same_function_in_other_units():
    model = create_threshold_model(2).replace(translator=ToneTranslator(brightness=[0.4]))
    scale = IntensityScale(0.25, 0.5)
    patches = create_image(8, 8)[None] * 0.8
    rescaled = model.rescale_input(scale)
    torch.testing.assert_close(rescaled(scale.invert().apply(patches)), model(patches))
    torch.testing.assert_close(rescaled.rescale_input(IDENTITY)(patches), model(patches))
