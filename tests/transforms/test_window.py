import pytest
import torch

from clms_monai import WindowCTd

CT_VALUES = (-1000, -90, 40, 400, 3000)


def create_volume(values):
    return torch.tensor(values, dtype=torch.float32).repeat(50).view(1, 10, -1, 5)


def test_ct_is_clipped():
    clipped = WindowCTd("image")({"image": create_volume(CT_VALUES)})["image"]
    assert clipped.unique().tolist() == [-200, -90, 40, 400, 700]


def test_input_tensor_is_not_modified():
    volume = create_volume(CT_VALUES)
    WindowCTd("image")({"image": volume})
    assert torch.equal(volume, create_volume(CT_VALUES))


@pytest.mark.parametrize("values", [(0, 300, 2000), (-40, 100, 900), (-2, 0.5, 4), (-900, 1500, 2500), (-1000, -1000)])
def test_mri_is_unchanged(values):
    assert torch.equal(WindowCTd("image")({"image": create_volume(values)})["image"], create_volume(values))
