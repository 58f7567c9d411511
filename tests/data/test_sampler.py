import pytest
import torch

from clms_monai.data.sampler import PAD_VALUE, PatchSampler, SliceIndex
from clms_monai.data.scan import Scan

CPU = torch.device("cpu")


def create_coordinate_scan(shape):
    """A scan whose three channels are each voxel's row, column and slice."""
    coordinates = torch.stack(torch.meshgrid(*map(torch.arange, shape), indexing="ij")).float()
    return Scan("coordinates", coordinates)


def create_rng(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("patch_size", [(5, 7), (5, 7, 3)])
@pytest.mark.parametrize("seed", range(5))
def test_patches_are_boxes_of_the_scan_and_match_their_maps(patch_size, seed):
    scan = create_coordinate_scan((12, 9, 6))
    sampler = PatchSampler([scan], patch_size=patch_size, device=CPU)
    images, maps = sampler.draw(create_rng(seed), 4, [scan.image + 100])
    assert images.shape == (4, 3, *patch_size)
    assert torch.equal(maps, images + 100)
    for axis in range(len(patch_size)):
        assert (images[:, axis].diff(dim=axis + 1) == 1).all()


def test_batch_is_determined_by_the_generator():
    sampler = PatchSampler([create_coordinate_scan((12, 9, 6))], patch_size=(4, 4, 2), device=CPU)
    assert torch.equal(sampler.draw(create_rng(1), 3)[0], sampler.draw(create_rng(1), 3)[0])
    assert not torch.equal(sampler.draw(create_rng(1), 3)[0], sampler.draw(create_rng(2), 3)[0])


@pytest.mark.parametrize(("slice_index", "expected"), [(0, [0, 1, 2]), (3, [2, 3, 4]), (5, [3, 4, 5])])
def test_3d_patch_is_centred_on_its_slice_within_the_scan(slice_index, expected):
    sampler = PatchSampler([create_coordinate_scan((4, 4, 6))], patch_size=(4, 4, 3), device=CPU)
    (images,) = sampler.get_patches(create_rng(), [SliceIndex(0, slice_index)])
    assert images[0, 2, 0, 0].tolist() == expected


def test_small_scan_is_centred_and_padded():
    scan = Scan("small", torch.ones(1, 2, 2, 2))
    images, maps = PatchSampler([scan], patch_size=(4, 2, 4), device=CPU).draw(create_rng(), 1, [scan.image])
    expected_map = torch.zeros(4, 2, 4)
    expected_map[1:3, :, 1:3] = 1
    assert torch.equal(maps[0, 0], expected_map)
    assert torch.equal(images[0, 0], expected_map.masked_fill(expected_map == 0, PAD_VALUE))


def test_focus_puts_a_small_structure_into_every_patch():
    label = torch.zeros(1, 64, 64, 20)
    label[0, 50, 3, 17] = 1
    sampler = PatchSampler([Scan("a", label, label)], patch_size=(8, 8, 4), device=CPU)
    indices = sampler.sample_indices(create_rng(), 5, sampler.find_occupied_slices([label]))
    (images,) = sampler.get_patches(create_rng(), indices, focus=[label])
    assert images.flatten(1).sum(1).tolist() == [1] * 5


def test_2d_epoch_holds_every_slice_once():
    sampler = PatchSampler([create_coordinate_scan((4, 4, 7))], patch_size=(4, 4), device=CPU)
    slice_indices = torch.cat(list(sampler.iterate_epoch(create_rng(), 3)))[:, 2, 0, 0]
    assert sorted(slice_indices.tolist()) == list(range(7))


def test_ignored_voxels_are_not_foreground():
    label = torch.zeros(1, 12, 12, 3, dtype=torch.uint8)
    label[0, :6, :, 1:] = 255
    label[0, 9, 8, 2] = 1
    sampler = PatchSampler([create_coordinate_scan((12, 12, 3))], patch_size=(3, 3), device=CPU)
    assert sampler.find_occupied_slices([label]) == [SliceIndex(0, 2)]
    (images,) = sampler.get_patches(create_rng(), [SliceIndex(0, 2)] * 4, focus=[label])
    assert images[:, :, 1, 1].tolist() == [[9, 8, 2]] * 4


def test_replacing_the_scans_by_an_empty_list_gives_an_empty_sampler():
    sampler = PatchSampler([create_coordinate_scan((4, 4, 2))], patch_size=(2, 2), device=CPU)
    assert sampler.replace(scans=[]).indices == []
