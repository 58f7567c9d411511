import pytest
import torch
from monai.data import MetaTensor

from clms_monai.transforms.orient import Reorientation, get_acquisition_axis


def create_volume(spacing, **meta):
    affine = torch.diag(torch.tensor([*spacing, 1.0]))
    return MetaTensor(torch.arange(60.0).view(1, 3, 4, 5), affine=affine, meta=meta)


def test_dicom_slice_axis_has_priority():
    assert get_acquisition_axis(create_volume([1, 3, 1], slice_axis=0)) == 0


def test_thickest_axis_is_the_slice_axis():
    assert get_acquisition_axis(create_volume([1, 3, 1])) == 1


@pytest.mark.parametrize(("plane", "expected"), [("sagittal", 0), ("coronal", 1), ("axial", 2)])
def test_plane_decides_for_nearly_isotropic_volumes(plane, expected):
    assert get_acquisition_axis(create_volume([1.1, 1, 1]), plane) == expected


def test_always_prefix_overrides_the_acquisition():
    assert get_acquisition_axis(create_volume([1, 3, 1], slice_axis=0), "always_axial") == 2


@pytest.mark.parametrize("spacing", [[3, 1, 1], [-1, 3, 1], [1, -1, -3]])
def test_undo_restores_the_array(spacing):
    volume = create_volume(spacing)
    reorientation = Reorientation.from_image(volume, "axial")
    assert torch.equal(reorientation.undo(reorientation.apply(volume.as_tensor())), volume.as_tensor())
