import pytest
import torch
from monai.data import MetaTensor

from clms_monai import InputError, OrientSlicesd, ResampleVolumed, RestoreGridd
from clms_monai.transforms.resample import resize_volume


def resample_zeros(scan_shape, scan_spacing, **arguments):
    data = {"image": torch.zeros(1, *scan_shape), "pixel_spacing": None, "slice_spacing": None}
    if scan_spacing:
        data |= {"pixel_spacing": scan_spacing[:2], "slice_spacing": scan_spacing[2]}
    return ResampleVolumed("image", **arguments)(data)


def test_all_three_axes_reach_the_target_spacing():
    result = resample_zeros((8, 6, 4), (1, 4, 6), shape=[8, 8, 8], spacing=[2, 2, 3])
    assert result["image"].shape == (1, 4, 12, 8)
    assert (result["pixel_spacing"], result["slice_spacing"]) == ((2, 2), 3)


@pytest.mark.parametrize(("scan_spacing", "target_spacing"), [(None, [2, 2, 3]), ((1, 4, 6), None)])
def test_without_a_spacing_the_volume_is_resized_to_the_training_shape(scan_spacing, target_spacing):
    assert resample_zeros((8, 6, 4), scan_spacing, shape=[5, 7, 9], spacing=target_spacing)["image"].shape == (
        1,
        5,
        7,
        9,
    )


def test_implausible_slice_spacing_is_refused():
    with pytest.raises(InputError, match=r"field of view is 1\.2e\+04 mm"):
        resample_zeros((8, 8, 4), (1, 1, 3000), shape=[8, 8, 4], spacing=[1, 1, 3])


@pytest.mark.parametrize("shape", [(6, 20, 36), (24, 20, 6)])
def test_resizing_keeps_the_position_of_each_voxel(shape):
    def create_coordinates(shape):
        return torch.stack(torch.meshgrid(*((torch.arange(count) + 0.5) / count for count in shape), indexing="ij"))

    interior = (slice(None), *[slice(2, -2)] * 3)
    resized = resize_volume(create_coordinates((12, 10, 18)), shape)
    torch.testing.assert_close(resized[interior], create_coordinates(shape)[interior])


def test_thin_slices_are_averaged_without_aliasing():
    alternating = (torch.arange(24) % 2).float().expand(1, 2, 2, 24)
    torch.testing.assert_close(resize_volume(alternating, (2, 2, 6))[..., 1:-1], torch.full((1, 2, 2, 4), 0.5))


def test_labels_get_no_intermediate_value():
    label = torch.tensor([1, 3, 255], dtype=torch.uint8).expand(1, 2, 2, 3)
    assert resize_volume(label, (3, 3, 6))[0, 1, 1].tolist() == [1, 1, 3, 3, 255, 255]


def test_probabilities_are_interpolated_back_to_the_grid_of_the_file():
    image = MetaTensor(torch.zeros(1, 4, 6, 8), affine=torch.diag(torch.tensor([-3.0, -1.0, -1.0, 1.0])))
    data = ResampleVolumed("image", shape=[4, 3, 2], spacing=[2, 2, 6])(OrientSlicesd("image")({"image": image}))
    assert data["image"].shape == (1, 4, 3, 2)
    restored = RestoreGridd("pred")({**data, "pred": torch.tensor([0.0, 1.0]).expand(1, 4, 3, 2)})["pred"]
    torch.testing.assert_close(restored, torch.tensor([0, 0.25, 0.75, 1]).view(1, 4, 1, 1).expand(1, 4, 6, 8))
