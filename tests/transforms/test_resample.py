import pytest
import torch

from clms_monai import CropPaddingd, InputError, ResampleSlicesd, RestoreGridd
from clms_monai.transforms.resample import resize_slices


def test_resizing_a_label_map_creates_no_new_label():
    labels = torch.tensor([0, 0, 4, 4], dtype=torch.uint8).view(1, 1, 4, 1)
    assert resize_slices(labels, (1, 6)).flatten().tolist() == [0, 0, 0, 4, 4, 4]


def test_slices_are_resampled_to_the_spacing():
    result = ResampleSlicesd("image", size=8, spacing=2.0)({"image": torch.zeros(1, 8, 6, 3), "pixel_spacing": (1, 4)})
    assert result["image"].shape == (1, 4, 12, 3)
    assert result["pixel_spacing"] == (2, 2)


def test_implausible_field_of_view_is_rejected():
    with pytest.raises(InputError, match="field of view is 4000 mm"):
        ResampleSlicesd("image", size=8, spacing=1.0)({"image": torch.zeros(1, 8, 8, 1), "pixel_spacing": (500, 500)})


def test_constant_border_is_cropped_and_restored():
    image = torch.zeros(1, 6, 7, 4)
    image[:, 1:3, 2:6, 1:2] = 1
    cropped = CropPaddingd("image")({"image": image})
    assert cropped["image"].shape == (1, 2, 4, 1)
    assert torch.equal(RestoreGridd("image")(cropped)["image"], image)
