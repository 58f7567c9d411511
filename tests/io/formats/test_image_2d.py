"""PNG, JPEG, BMP and GIF images."""

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from clms_monai.errors import InputError
from clms_monai.io import Case, read_image, read_label, read_probabilities, write_probabilities
from tests.io.factories import create_noise, write_case_mask, write_image_2d

COLOURS = (create_noise((40, 60, 3)) % 256).astype(np.uint8)


def create_corner_mask():
    """Return an image 60 wide and 40 high that is white at the top right."""
    array = np.zeros((40, 60), np.uint8)
    array[:8, -12:] = 255
    return array


@pytest.mark.parametrize(("sample_count", "channel_count"), [(2, 1), (3, 3), (4, 3)])
def test_16_bit_png_with_colour_or_alpha_keeps_its_values(tmp_path, sample_count, channel_count):
    samples = create_noise((4, 6, sample_count)).astype(np.uint16) * 60
    samples[..., channel_count:] = 65535
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(samples))
    assert np.array_equal(read_image(tmp_path / "a.png"), samples[..., :channel_count].T)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_matches_pillow(tmp_path, name, orientation):
    upright = Image.fromarray(COLOURS)
    upright.getexif()[ExifTags.Base.Orientation] = orientation
    image = read_image(write_image_2d(tmp_path / name, COLOURS, exif=upright.getexif()))
    assert np.array_equal(image, np.asarray(ImageOps.exif_transpose(upright)).T)


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
def test_animation_is_refused(tmp_path, name):
    path = write_image_2d(tmp_path / name, COLOURS, save_all=True, append_images=[Image.fromarray(255 - COLOURS)])
    with pytest.raises(InputError, match="is an animation"):
        read_image(path)


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda: imagecodecs.webp_encode(COLOURS), "WebP"),
        (
            lambda: imagecodecs.jpeg8_encode(create_noise((8, 8)).astype(np.uint16), bitspersample=12),
            "more than 8 bits",
        ),
    ],
)
def test_unsupported_content_is_named(tmp_path, encode, message):
    (tmp_path / "a.jpg").write_bytes(encode())
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("name", ["a.png", "a.PNG", "a.tif", "a.bmp"])
def test_axes_are_channels_width_height(tmp_path, name):
    image = read_image(write_image_2d(tmp_path / name, COLOURS))
    assert np.array_equal(image, COLOURS.T)
    assert image.meta["spacing_known"] is False


def test_opaque_alpha_changes_nothing(tmp_path):
    rgba = np.dstack([COLOURS, np.full((40, 60), 255, np.uint8)])
    assert np.array_equal(read_image(write_image_2d(tmp_path / "a.png", rgba)), COLOURS.T)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bit_greyscale_keeps_its_values(tmp_path, name):
    path = write_image_2d(tmp_path / name, np.array([[0, 1000, 60000]], np.uint16))
    assert read_image(path).ravel().tolist() == [0, 1000, 60000]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_exif_orientation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = read_image(write_image_2d(tmp_path / name, create_corner_mask(), exif=exif))
    label = read_label(write_image_2d(tmp_path / "upright.png", np.rot90(create_corner_mask(), -1)), like=image)
    assert np.array_equal(image > 128, label)
    assert Image.open(write_case_mask(label[0], image, tmp_path)).size == (40, 60)


def test_png_mask_has_the_orientation_of_its_image(tmp_path):
    image = read_image(write_image_2d(tmp_path / "a.png", create_corner_mask()))
    path = write_case_mask(image[0] > 128, image, tmp_path)
    assert path.name == "case.png"
    assert np.array_equal(Image.open(path), create_corner_mask() // 255)
    assert np.array_equal(Image.open(path).convert("L"), create_corner_mask())


@pytest.mark.parametrize("mask_format", ["png", "nifti", "nrrd"])
@pytest.mark.parametrize("class_count", [1, 3])
def test_written_mask_reads_back(tmp_path, mask_format, class_count):
    image = read_image(write_image_2d(tmp_path / "a.png", COLOURS))
    mask = create_noise((60, 40)) % (class_count + 1)
    path = write_case_mask(mask, image, tmp_path, mask_format, "abc"[:class_count])
    assert np.array_equal(read_label(path, like=image, classes=class_count)[0], mask)


@pytest.mark.parametrize("class_count", [1, 3])
def test_written_probabilities_read_back(tmp_path, class_count):
    case = Case("a", (write_image_2d(tmp_path / "a.png", COLOURS),))
    image = read_image(case.images[0])
    probabilities = torch.rand(class_count, 60, 40)
    write_probabilities(probabilities, like=image, directory=tmp_path, case=case)
    assert torch.equal(read_probabilities(tmp_path, "a", like=image), probabilities)
