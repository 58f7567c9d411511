import numpy as np
import pytest
from PIL import Image, ImageFilter

from clms_monai.errors import InputError
from clms_monai.io import read_label

DISC = (np.hypot(*(np.indices((64, 80)) - 30)) <= 20).astype(np.uint8)
ZONES = DISC + DISC * (np.arange(80) > 30)
COLOURED_ZONES = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0)], np.uint8)[ZONES]


def round_trip_label(path, array, **options):
    """Save `array` (height, width[, channels]) or a Pillow image, and return its label as (height, width)."""
    image = array if isinstance(array, Image.Image) else Image.fromarray(array)
    image.save(path, quality=95)
    return read_label(path, **options).numpy()[0].T


@pytest.mark.parametrize(
    "array",
    [
        DISC,
        DISC * 255,
        DISC > 0,
        DISC.astype(np.uint16) * 65535,
        np.dstack([DISC * 255] * 3),
        np.dstack([DISC * 255, DISC * 0, DISC * 0]),
        np.dstack([DISC * 0] * 3 + [DISC * 255]),
        np.dstack([DISC * 0 + 255] * 3 + [DISC * 255]),
    ],
    ids=["0/1", "0/255", "1 bit", "16 bits", "RGB", "red", "black on transparent", "white on transparent"],
)
def test_binary_images_read_as_zero_and_one(tmp_path, array):
    assert np.array_equal(round_trip_label(tmp_path / "a.png", array, classes=1), DISC)


def test_blurred_mask_is_thresholded_at_128(tmp_path):
    blurred = Image.fromarray(DISC * 255).filter(ImageFilter.GaussianBlur(0.7))
    assert np.array_equal(round_trip_label(tmp_path / "a.png", blurred, classes=1), np.asarray(blurred) >= 128)


def test_binary_jpeg_is_thresholded(tmp_path):
    assert np.array_equal(round_trip_label(tmp_path / "a.jpg", DISC * 255, classes=1), DISC)


@pytest.mark.parametrize("label_map", [None, "255:1"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("quality", [75, 95, 100])
def test_png_converted_from_jpeg_is_thresholded(tmp_path, quality, mode, label_map):
    Image.fromarray(DISC * 255).convert(mode).save(tmp_path / "a.jpg", quality=quality)
    with Image.open(tmp_path / "a.jpg") as image:
        assert np.array_equal(round_trip_label(tmp_path / "a.png", image, classes=["polyp"], label_map=label_map), DISC)


def test_regions_near_black_and_white_are_not_thresholded(tmp_path):
    array = np.array([0, 1, 254, 255], np.uint8).repeat(20)[None].repeat(20, axis=0)
    assert np.array_equal(round_trip_label(tmp_path / "a.png", array), array)


@pytest.mark.parametrize(("array", "classes"), [(ZONES * 127, None), (DISC, 1), (DISC * 255, 2)])
def test_jpeg_cannot_store_class_indices(tmp_path, array, classes):
    with pytest.raises(InputError, match="Save the masks as PNG"):
        round_trip_label(tmp_path / "a.jpg", array.astype(np.uint8), classes=classes)


@pytest.mark.parametrize(
    ("indices", "palette", "classes", "expected"),
    [
        (ZONES, [0, 0, 255, 255, 0, 0, 0, 255, 0], 2, ZONES),
        (1 - DISC, [255, 255, 255, 0, 0, 0], 1, DISC),
        (DISC, [0, 0, 0, 255, 255, 255, 255, 0, 0], 2, DISC),
    ],
)
def test_palette_gives_indices_unless_it_is_black_and_white(tmp_path, indices, palette, classes, expected):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    assert np.array_equal(round_trip_label(tmp_path / "a.png", image, classes=classes), expected)


def test_unassigned_colours_are_listed(tmp_path):
    with pytest.raises(InputError, match="#00ff00.*#ff0000"):
        round_trip_label(tmp_path / "a.png", COLOURED_ZONES)


@pytest.mark.parametrize(
    "label_map", ["#FF0000:1,#00ff00:2", "red=1 green=2", "(255,0,0):1, (0,255,0):2", {(255, 0, 0): 1, "lime": 2}]
)
def test_label_map_assigns_colours(tmp_path, label_map):
    assert np.array_equal(round_trip_label(tmp_path / "a.png", COLOURED_ZONES, label_map=label_map), ZONES)


def test_label_map_inverts_a_black_on_white_mask(tmp_path):
    assert np.array_equal(round_trip_label(tmp_path / "a.png", 255 - DISC * 255, label_map="black:1,white:0"), DISC)
