import pytest
import torch

from clms_monai.methods.crots import create_mosaic

POSITIONS = torch.arange(400.0).view(1, 1, 20, 20)


@pytest.fixture
def mosaics():
    """Mosaics of four images whose pixel values are 1000 * image index + position."""
    torch.manual_seed(0)
    images = POSITIONS + 1000 * torch.arange(4).view(4, 1, 1, 1)
    return create_mosaic(torch.Generator().manual_seed(0), images)


def test_mosaic_preserves_pixel_positions(mosaics):
    assert (mosaics % 1000 == POSITIONS).all()


def test_mosaic_keeps_the_first_quadrant_of_each_image(mosaics):
    assert (mosaics[:, 0, 0, 0] // 1000).tolist() == [0, 1, 2, 3]


def test_mosaic_combines_several_images(mosaics):
    assert len((mosaics[0] // 1000).unique()) > 1
