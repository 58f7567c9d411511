import pytest
import torch
from monai.data import MetaTensor
from torch.testing import assert_close

from clms_monai import InputError, RandomAppearance, RandomGeometry
from clms_monai.transforms.augment import apply_gaussian_blur, mix_boxes

GEOMETRY = RandomGeometry(degrees=40, zoom=1.3, shift=0.1, half_crop=0.5)


def create_rng(seed=0):
    return torch.Generator().manual_seed(seed)


def create_images(*shape):
    return torch.rand(shape, generator=create_rng(1)) * 2 - 1


@pytest.mark.parametrize("shape", [(6, 1, 16, 16), (6, 1, 16, 20, 3)])
def test_images_and_maps_get_the_same_geometry(shape):
    masks = (create_images(*shape) > 0).float()
    images, moved_masks = GEOMETRY(create_rng(), masks * 2 - 1, masks)
    assert_close((images + 1) / 2, moved_masks)
    assert not torch.equal(moved_masks, masks)


@pytest.mark.parametrize(
    "augment",
    [
        lambda images: GEOMETRY(create_rng(), images)[0],
        lambda images: mix_boxes(create_rng(), 1.0, images)[0],
        lambda images: apply_gaussian_blur(images, torch.tensor([0.5, 1.0, 1.5])),
    ],
    ids=["geometry", "mix_boxes", "blur"],
)
def test_every_slice_of_a_3d_batch_gets_the_2d_transform(augment):
    images = create_images(3, 2, 12, 16, 4)
    assert_close(augment(images), torch.stack([augment(image) for image in images.unbind(4)], dim=4))


def test_rotation_of_a_non_square_image_preserves_a_disc():
    rows, columns = torch.meshgrid(torch.arange(32) - 15.5, torch.arange(96) - 47.5, indexing="ij")
    disc = torch.exp(-(rows**2 + columns**2) / 50).expand(4, 1, -1, -1)
    _, rotated = RandomGeometry(degrees=90)(create_rng(), disc, disc)
    assert_close(rotated, disc, atol=0.02, rtol=0)


def test_slice_axis_can_be_flipped():
    images = torch.tensor([-1.0, 0, 1]).expand(16, 1, 1, 1, 3)
    (flipped,) = RandomGeometry(flips=(2,))(create_rng(), images)
    assert flipped.view(16, 3).unique(dim=0).tolist() == [[-1, 0, 1], [1, 0, -1]]


def test_flip_of_a_missing_axis_is_rejected():
    with pytest.raises(InputError, match=r"flips=\(2,\)"):
        RandomGeometry(flips=(2,))(create_images(1, 1, 4, 4))


def test_label_maps_are_not_interpolated():
    images = create_images(4, 1, 16, 16, 2)
    _, labels = GEOMETRY(create_rng(), images, (images > 0).to(torch.uint8) * 255)
    assert labels.dtype == torch.uint8
    assert labels.unique().tolist() == [0, 255]


def test_next_flips_predicts_the_next_call():
    geometry = RandomGeometry(flips=(1,))
    rng = create_rng()
    expected = geometry.peek_flips(rng, 8)
    (flipped,) = geometry(rng, torch.tensor([0.0, 1.0]).expand(8, 1, 1, 2))
    assert [(bool(value),) for value in flipped[:, 0, 0, 0]] == expected


@pytest.mark.parametrize("shape", [(4, 1, 12, 16), (4, 3, 12, 16, 1), (4, 3, 12, 16, 5)])
def test_appearance_keeps_shape_and_range(shape):
    images = create_images(*shape)
    changed = RandomAppearance()(create_rng(), images)
    assert changed.shape == shape
    assert changed.abs().max() <= 1
    assert not torch.equal(changed, images)


def test_slices_of_a_sample_differ_in_appearance_only_by_noise():
    changed = RandomAppearance(chance=1.0)(create_rng(), torch.zeros(8, 1, 32, 32, 2)).mean((1, 2, 3))
    assert_close(changed[:, 0], changed[:, 1], atol=0.02, rtol=0)
    assert changed[:, 0].std() > 0.1


@pytest.mark.parametrize(
    ("transform", "get_images"), [(RandomAppearance(), lambda result: result), (GEOMETRY, lambda result: result[0])]
)
def test_call_without_rng_uses_the_default_generator(transform, get_images):
    images = create_images(2, 1, 8, 8, 2)
    torch.manual_seed(5)
    assert torch.equal(transform(MetaTensor(images)), get_images(transform(create_rng(5), images)))


def test_image_without_batch_axis_is_rejected():
    with pytest.raises(InputError, match=r"Expected a batch.*\(1, 8, 8\)"):
        RandomAppearance()(create_images(1, 8, 8))
