import pytest
import torch

from clms_monai import Generator, InputError


def test_default_generator_has_the_published_parameter_count():
    with torch.device("meta"):
        assert round(sum(parameter.numel() for parameter in Generator().parameters()) / 1e6, 1) == 41.8


@pytest.mark.parametrize("shape", [(21, 34), (64, 64, 8), (9, 5, 1), (3, 17, 11)])
def test_output_has_the_size_and_range_of_the_input(shape):
    output = Generator(widths=(4, 4, 4), spatial_dims=len(shape))(torch.rand(1, 1, *shape) * 2 - 1)
    assert output.shape == (1, 3, *shape)
    assert output.abs().max() <= 1


def test_2d_generator_translates_a_3d_batch_slice_by_slice():
    generator = Generator(channels=1, widths=(4, 4, 4))
    images = torch.rand(2, 1, 8, 8, 3)
    torch.testing.assert_close(generator(images)[..., 1], generator(images[..., 1]))


@pytest.mark.parametrize(("spatial_dims", "extra_arguments"), [(2, {}), (3, {"spatial_dims": 3})])
def test_spatial_dims_is_stored_only_in_3d(spatial_dims, extra_arguments):
    generator = Generator(widths=[4, 4], spatial_dims=spatial_dims)
    assert generator.arguments() == {"channels": 3, "widths": [4, 4], **extra_arguments}


def test_unsupported_spatial_dims_is_rejected():
    with pytest.raises(InputError, match="spatial_dims must be 2 or 3"):
        Generator(spatial_dims=1)
