"""Matching a scan to the channel count of a model."""

import numpy as np
import pytest
from monai.data import MetaTensor

from clms_monai.errors import InputError
from clms_monai.transforms.load import LoadScand
from tests.io.factories import (
    create_noise,
)

GREY = create_noise((1, 12, 10)).astype(np.float32)


def load_array(array, channel_count):
    return LoadScand("image", channels=channel_count)({"image": MetaTensor(array)})["image"]


def test_colour_image_is_refused_by_a_one_channel_model():
    with pytest.raises(InputError, match=r"takes 1 channel\(s\), and this scan has 3"):
        load_array(create_noise((3, 12, 10)).astype(np.float32), 1)


def test_greyscale_stored_as_rgb_is_reduced_to_one_channel():
    assert np.array_equal(load_array(np.concatenate([GREY - 1, GREY, GREY + 1]), 1), GREY)


def test_greyscale_is_repeated_for_a_three_channel_model():
    assert np.array_equal(load_array(GREY, 3), GREY.repeat(3, axis=0))


def test_volume_is_not_repeated_for_a_model_of_three_sequences():
    with pytest.raises(InputError, match=r"takes 3 channel\(s\), and this scan has 1"):
        load_array(GREY[..., None], 3)
