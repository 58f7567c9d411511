import numpy as np
import pytest
from PIL import Image, ImageColor

from clms_monai.errors import InputError
from clms_monai.reporting import drawing


def render_centre_pixel(prediction, label):
    overlay = drawing.render_agreement_overlay(np.array([[prediction]]), np.array([[label]]), Image.new("L", (9, 9)))
    return overlay.convert("RGBA").getpixel((4, 4))


@pytest.mark.parametrize(
    ("prediction", "label", "category"), [(1, 1, "Correct"), (1, 0, "Extra"), (0, 1, "Missed"), (2, 1, "Wrong class")]
)
def test_agreement_overlay_uses_the_legend_colours(prediction, label, category):
    expected = ImageColor.getrgb(drawing.get_agreement_legend(is_multiclass=True)[category])
    assert render_centre_pixel(prediction, label)[:3] == expected


def test_agreement_overlay_is_transparent_on_background():
    assert render_centre_pixel(0, 0)[3] == 0


def test_render_slice_rejects_a_volume():
    with pytest.raises(InputError, match=r"got \(4, 4, 5\)"):
        drawing.render_slice(np.zeros((4, 4, 5)), (8, 8))


def test_100_classes_have_distinct_colours_that_match_the_legend():
    mask = np.arange(1, 101).reshape(10, 10)
    overlay = np.asarray(drawing.render_class_overlay(mask, Image.new("L", (10, 10))).convert("RGBA"))
    expected = [ImageColor.getrgb(drawing.get_overlay_colour(index)) for index in range(1, 101)]
    assert list(map(tuple, overlay[..., :3].reshape(-1, 3))) == expected
    assert len(set(expected)) == 100
