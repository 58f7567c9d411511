import json
import math
import random

import pytest
import torch
from monai.networks.nets import DynUNet

from clms_monai import InputError
from clms_monai.data.planning import ScanGeometry, VolumePlanner, plan_topology

THICK_SLICES = VolumePlanner(field_of_view=(320, 320, 200), spacing=(1.6, 1.6, 8.0))


def create_random_planners(count):
    rng = random.Random(0)
    for _ in range(count):
        shape = (rng.randint(8, 600), rng.randint(8, 600), rng.randint(2, 400))
        spacing = tuple(2 ** rng.uniform(-2, 3.5) for _ in range(3))
        yield VolumePlanner.from_scans([ScanGeometry(shape, spacing)]), 2 ** rng.randint(12, 24)


def test_planner_takes_the_median_of_the_scans_with_known_spacing():
    scans = [
        ScanGeometry((100, 100, 10), (1.0, 1.0, 5.0)),
        ScanGeometry((200, 200, 20), (0.6, 0.6, 3.0)),
        ScanGeometry((400, 400, 90), (2.0, 2.0, 4.0)),
        ScanGeometry((9, 9, 9), None),
    ]
    assert VolumePlanner.from_scans(scans) == VolumePlanner(field_of_view=(120, 120, 60), spacing=(1, 1, 4))


def test_planner_counts_voxels_if_no_spacing_is_known():
    expected = VolumePlanner(field_of_view=(30, 20, 10), spacing=(1, 1, 1), spacing_known=False)
    assert VolumePlanner.from_scans([ScanGeometry((30, 20, 10), None)]) == expected


@pytest.mark.parametrize(
    ("max_voxels", "expected"),
    [(10**7, [1.6, 1.6, 8.0]), (80 * 80 * 25, [4.0, 4.0, 8.0]), (32 * 32 * 20, [10.0, 10.0, 10.0])],
)
def test_finest_axes_are_coarsened_first(max_voxels, expected):
    assert THICK_SLICES.plan_spacing(max_voxels) == expected


def test_spacing_is_the_finest_within_the_voxel_limit():
    for planner, max_voxels in create_random_planners(300):
        spacing = planner.plan_spacing(max_voxels)
        native_spacing = [min(planner.spacing[:2])] * 2 + [planner.spacing[2]]
        voxel_count = math.prod(planner.field_of_view) / math.prod(spacing)
        native_count = math.prod(planner.field_of_view) / math.prod(native_spacing)
        assert voxel_count == pytest.approx(min(max_voxels, native_count), rel=1e-3)
        assert spacing[0] == spacing[1]
        assert all(step > native - 1e-4 for step, native in zip(spacing, native_spacing, strict=True))


@pytest.mark.parametrize(
    ("max_voxels", "expected"), [(10**7, [80, 80, 16]), (2**16, [64, 64, 16]), (2**13, [32, 32, 8]), (64, [4, 4, 4])]
)
def test_patch_is_close_to_a_cube_in_millimetres(max_voxels, expected):
    assert THICK_SLICES.plan_patch_size([4, 4, 8], max_voxels) == expected


def test_patch_fits_the_voxel_limit_and_the_median_scan():
    for planner, max_voxels in create_random_planners(300):
        spacing = planner.plan_spacing(max_voxels * 3)
        patch_size = planner.plan_patch_size(spacing, max_voxels)
        assert math.prod(patch_size) <= max_voxels
        for side, length in zip(patch_size, planner.compute_shape(spacing), strict=True):
            assert side in (4, 8) or side % 16 == 0
            assert side <= max(length, 16)


def test_thick_slices_are_not_convolved_or_halved_at_first():
    assert plan_topology([1, 1, 4], [64, 64, 16], 6) == {
        "kernel_sizes": [[3, 3, 1], [3, 3, 1], [3, 3, 3], [3, 3, 3], [3, 3, 3]],
        "strides": [[1, 1, 1], [2, 2, 1], [2, 2, 1], [2, 2, 2], [2, 2, 2]],
    }


def test_isotropic_axes_are_treated_alike():
    expected = {"kernel_sizes": [[3, 3, 3]] * 4, "strides": [[1, 1, 1]] + [[2, 2, 2]] * 3}
    assert plan_topology([1, 1, 1.2], [128, 128, 128], 4) == expected


def test_planned_network_returns_the_patch_size():
    for planner, max_voxels in create_random_planners(25):
        spacing = planner.plan_spacing(max_voxels)
        patch_size = planner.plan_patch_size(spacing, 2**12)
        topology = json.loads(json.dumps(plan_topology(spacing, patch_size, 5)))
        strides = topology["strides"]
        network = DynUNet(3, 1, 1, topology["kernel_sizes"], strides, strides[1:], filters=[1] * 5, norm_name="batch")
        assert network(torch.zeros(1, 1, *patch_size)).shape == (1, 1, *patch_size)


def test_strides_divide_any_patch_and_skip_no_voxel():
    rng = random.Random(0)
    for planner, _ in create_random_planners(300):
        patch_size = [rng.randint(1, 200) for _ in range(3)]
        topology = plan_topology(planner.spacing, patch_size, 6)
        assert 3 <= len(topology["strides"]) <= 6
        for axis, side in enumerate(patch_size):
            total_stride = math.prod(stride[axis] for stride in topology["strides"])
            assert side % total_stride == 0
            assert side // total_stride >= min(side, 4)
            for kernel_size, stride in zip(topology["kernel_sizes"], topology["strides"], strict=True):
                assert kernel_size[axis] >= stride[axis]


@pytest.mark.parametrize("spacing", [2.0, None, [1, 1], [1, 1, 0], [1, 1, "3"], [1, 1, math.nan]])
def test_invalid_spacing_is_refused(spacing):
    with pytest.raises(InputError, match=r"spacing: .* three positive numbers"):
        THICK_SLICES.plan_patch_size(spacing, 2**16)


@pytest.mark.parametrize("patch_size", [64, [64, 64], [64, 64, 1.5]])
def test_invalid_patch_size_is_refused(patch_size):
    with pytest.raises(InputError, match=r"size: .* three positive integers"):
        plan_topology([1, 1, 1], patch_size, 5)
