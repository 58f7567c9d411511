import itertools
import tracemalloc

import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813
import torch
from monai.data import MetaTensor
from scipy.spatial.transform import Rotation

from clms_monai.evaluation import measurements
from clms_monai.evaluation.measurements import ClassMeasurement, measure_classes
from clms_monai.io import read_image


def create_scan(shape, matrix=None, channel_count=1, **metadata):
    affine = np.eye(4)
    if matrix is not None:
        affine[:3, :3] = matrix
    return MetaTensor(torch.ones(channel_count, *shape), affine=affine, meta=metadata)


def measure_block(shape, matrix=None, **metadata):
    """Measure a class that fills the scan."""
    return measure_classes(np.ones(shape, np.uint8), create_scan(shape, matrix, **metadata), 1)[0]


@pytest.mark.parametrize("seed", range(8))
def test_oblique_scan_agrees_with_simpleitk(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(measurements, "_CHUNK_VOXEL_COUNT", 7)
    rng = np.random.default_rng(seed)
    labels = rng.choice(4, (13, 11, 9), p=[0.68, 0.3, 0.01, 0.01]).astype(np.uint8)
    scan = sitk.GetImageFromArray(rng.normal(100, 30, labels.shape).astype(np.float32).T)
    scan.SetSpacing(rng.uniform(0.4, 4, 3))
    scan.SetDirection(Rotation.random(rng=rng).as_matrix().ravel())
    sitk.WriteImage(scan, tmp_path / "scan.nrrd")
    mask = sitk.GetImageFromArray(labels.T)
    mask.CopyInformation(scan)
    statistics = sitk.LabelIntensityStatisticsImageFilter()
    statistics.Execute(mask, scan)
    corner_offsets = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))

    for index, actual in enumerate(measure_classes(labels, read_image(tmp_path / "scan.nrrd"), 3), start=1):
        corners = (np.argwhere(labels == index)[:, None] + corner_offsets).reshape(-1, 3)
        points = [scan.TransformContinuousIndexToPhysicalPoint(corner) for corner in corners.tolist()]
        assert actual.voxel_count == statistics.GetNumberOfPixels(index)
        assert actual.volume_ml == pytest.approx(statistics.GetPhysicalSize(index) / 1000)
        assert actual.mean_intensities == pytest.approx([statistics.GetMean(index)])
        assert actual.component_count == sitk.GetArrayFromImage(sitk.ConnectedComponent(mask == index)).max()
        assert actual.extents_mm == pytest.approx(np.ptp(points, axis=0))


def test_extents_follow_the_patient_axes_and_not_the_file_axes():
    sagittal = [[0, 0, -3], [0.5, 0, 0], [0, -2, 0]]
    assert measure_block((10, 4, 2), sagittal).extents_mm == (6, 5, 8)


def test_shear_changes_the_extent_and_not_the_volume():
    actual = measure_block((10, 10, 5), [[1, 0, 0], [0, 1, 1.5], [0, 0, 2]])
    assert actual.volume_ml == pytest.approx(1)
    assert actual.extents_mm == (10, 17.5, 10)


def test_2d_image_has_an_area_a_width_and_a_height():
    assert measure_block((10, 4), np.diag([0.5, 2, 7])) == ClassMeasurement(40, 1, (1,), None, 40, (5, 8))


@pytest.mark.parametrize("shape", [(6, 4), (3, 4, 2)])
def test_unknown_spacing_gives_only_counts(shape):
    assert measure_block(shape, spacing_known=False) == ClassMeasurement(24, 1, (1,), None, None, None)


def test_unknown_orientation_gives_a_volume_and_no_extents():
    actual = measure_block((10, 10, 10), position_known=False)
    assert (actual.volume_ml, actual.extents_mm) == (1, None)


def test_absent_class_has_zero_size_and_no_intensity():
    actual = measure_classes(np.full((2, 2, 2), 255, np.uint8), create_scan((2, 2, 2)), 2)
    assert actual == [ClassMeasurement(0, 0, (), 0, None, (0, 0, 0))] * 2


def test_each_channel_has_a_mean():
    scan = create_scan((2, 2), channel_count=3)
    scan[:, 0] = torch.tensor([[2.0, 4], [10, 20], [-1, -2]])
    assert measure_classes(np.array([[1, 1], [0, 0]]), scan, 1)[0].mean_intensities == (3, 15, -1.5)


def test_mask_on_another_grid_is_rejected():
    with pytest.raises(ValueError, match="labels has shape"):
        measure_classes(np.ones((2, 3), np.uint8), create_scan((3, 2)), 1)


def test_distant_voxels_need_less_memory_than_the_scan():
    labels = np.zeros((100, 100, 100), np.uint8)
    labels[0, 0, 0] = labels[-1, -1, -1] = 1
    scan = create_scan(labels.shape)
    tracemalloc.start()
    (actual,) = measure_classes(labels, scan, 1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (actual.component_count, actual.extents_mm) == (2, (100, 100, 100))
    assert peak_bytes < 2 * labels.size
