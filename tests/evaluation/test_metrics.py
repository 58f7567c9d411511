import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from medpy.metric import binary as medpy
from monai import metrics as monai_metrics
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from clms_monai.errors import InputError
from clms_monai.evaluation import VolumeMetrics, surfaces, voxels

SEEDED_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=60)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@st.composite
def draw_mask_pair(draw):
    """Two non-empty masks, from noisy to smooth, on an anisotropic 2D or 3D grid."""
    shape = draw(st.lists(st.integers(2, 10), min_size=2, max_size=3))
    spacing = [draw(st.floats(0.2, 6)) for _ in shape]
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    fields = (gaussian_filter(rng.random(shape), draw(st.floats(0, 2))) for _ in range(2))
    prediction, label = (field >= np.quantile(field, draw(st.floats(0.05, 0.95))) for field in fields)
    return prediction, label, spacing


def score_arrays(prediction, label, spacing=None, metrics=None, **options):
    masks = (torch.as_tensor(mask)[None] for mask in (prediction, label))
    return (metrics or VolumeMetrics())(*masks, spacing=spacing, **options)[1]


def compute_brute_force_scores(prediction, label, spacing):
    def find_surface(mask):
        foreground = set(map(tuple, np.argwhere(mask)))
        steps = [sign * row for row in np.eye(mask.ndim, dtype=int) for sign in (1, -1)]
        surface = [voxel for voxel in foreground if any(tuple(voxel + step) not in foreground for step in steps)]
        return np.array(surface) * spacing

    distances = np.linalg.norm(find_surface(prediction)[:, None] - find_surface(label), axis=2)
    forward = distances.min(1)
    backward = distances.min(0)
    intersection_count = (prediction & label).sum()
    expected = {
        "dice": 2 * intersection_count / (prediction.sum() + label.sum()),
        "iou": intersection_count / (prediction | label).sum(),
        "sensitivity": intersection_count / label.sum(),
        "specificity": (~prediction & ~label).sum() / (~label).sum() if not label.all() else math.nan,
        "asd_mm": np.mean([*forward, *backward]),
        "hd95_mm": max(np.percentile(forward, 95), np.percentile(backward, 95)),
        "surface_dice": np.mean([distance <= 2.00002 for distance in (*forward, *backward)]),
    }
    if label.ndim == 2:
        return expected | {"area_mm2": prediction.sum() * np.prod(spacing)}
    slice_dice = 2 * (prediction & label).sum((0, 1)) / np.maximum(prediction.sum((0, 1)) + label.sum((0, 1)), 1)
    return expected | {
        "volume_error_ml": (prediction.sum() - label.sum()) * np.prod(spacing) / 1000,
        "volume_abs_error_percent": abs(prediction.sum() / label.sum() - 1) * 100,
        "slice_dice_2d": slice_dice[label.any((0, 1))].mean(),
    }


def assert_scores(scores, expected, tolerance=1e-4):
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=tolerance, nan_ok=True)


@pytest.mark.parametrize("on_cpu", [True, False], ids=["cpu path", "gpu path"])
@SEEDED_SETTINGS
@given(draw_mask_pair(), st.sampled_from("CF"))
def test_agrees_with_brute_force(on_cpu, pair, layout):
    prediction, label, spacing = pair
    masks = (np.asarray(mask, order=layout) for mask in (prediction, label))
    with mock.patch.object(voxels, "is_on_cpu", lambda _: on_cpu):
        assert_scores(score_arrays(*masks, spacing), compute_brute_force_scores(*pair), 1e-6)


@SEEDED_SETTINGS
@given(draw_mask_pair())
def test_agrees_with_medpy(pair):
    prediction, label, _ = pair
    expected = {
        "dice": medpy.dc(prediction, label),
        "iou": medpy.jc(prediction, label),
        "sensitivity": medpy.sensitivity(prediction, label),
        "asd_mm": medpy.assd(*pair),
        "hd100_mm": medpy.hd(*pair),
    }
    assert_scores(score_arrays(*pair, VolumeMetrics(percentile=100)), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@settings(SEEDED_SETTINGS, max_examples=20)
@given(draw_mask_pair())
def test_agrees_with_monai(pair):
    masks = [torch.from_numpy(mask)[None, None].float() for mask in pair[:2]]
    options = {"include_background": True, "spacing": pair[2]}
    expected = {
        "asd_mm": monai_metrics.compute_average_surface_distance(*masks, symmetric=True, **options).item(),
        "hd95_mm": monai_metrics.compute_hausdorff_distance(*masks, percentile=95, **options).item(),
        "surface_dice": monai_metrics.compute_surface_dice(*masks, [2.00002], **options).item(),
    }
    assert_scores(score_arrays(*pair), expected)


@SEEDED_SETTINGS
@given(draw_mask_pair(), st.integers(0, 2**16))
def test_aupr_is_the_area_under_the_step_function_with_grouped_ties(pair, seed):
    prediction, label, _ = pair
    probability = (np.random.default_rng(seed).integers(0, 6, label.shape) + 2 * label) / 8
    points = [(0, 1)]
    for threshold in np.unique(probability)[::-1]:
        selected_labels = label[probability >= threshold]
        points.append((selected_labels.sum() / label.sum(), selected_labels.mean()))
    area = sum((recall - before) * precision for (before, _), (recall, precision) in itertools.pairwise(points))
    assert_scores(score_arrays(prediction, label, probabilities=torch.from_numpy(probability)[None]), {"aupr": area})


def test_chunks_smaller_than_a_surface_give_the_same_distances(monkeypatch):
    monkeypatch.setattr(surfaces, "PAIRS_PER_CHUNK", 100)
    points = torch.from_numpy(np.random.default_rng(0).random((2, 37, 3)) * 500)
    torch.testing.assert_close(
        surfaces.compute_distances_by_chunks(*points), surfaces.compute_distances_by_tree(*points)
    )


@needs_cuda
@SEEDED_SETTINGS
@given(draw_mask_pair())
def test_cuda_equals_the_cpu(pair):
    prediction, label, spacing = pair
    probabilities = torch.from_numpy(gaussian_filter(prediction.astype(float), 1))[None]
    on_gpu = score_arrays(torch.from_numpy(prediction).cuda(), label, spacing, probabilities=probabilities.cuda())
    assert_scores(on_gpu, score_arrays(*pair, probabilities=probabilities), 1e-6)


def test_distance_between_slices_uses_the_slice_spacing():
    label = np.zeros((5, 5, 5), bool)
    label[2, 2, 1] = True
    assert_scores(score_arrays(np.roll(label, 2, axis=2), label, (0.5, 0.5, 3)), {"asd_mm": 6, "hd95_mm": 6, "dice": 0})


@pytest.mark.parametrize("shape", [(20, 3, 3), (20, 1, 1)])
def test_asd_pools_both_surfaces_and_hd95_takes_the_larger_direction(shape):
    label = np.zeros(shape, bool)
    label[:9, 0, 0] = True
    prediction = label.copy()
    prediction[18, 0, 0] = True
    assert_scores(score_arrays(prediction, label, (1, 1, 1)), {"dice": 18 / 19, "asd_mm": 10 / 19, "hd95_mm": 5.5})


def test_empty_masks_never_score_a_distance_of_zero():
    empty = np.zeros((4, 4, 4), bool)
    full = ~empty
    one_empty = {"dice": 0, "surface_dice": 0, "asd_px": math.inf, "hd95_px": math.inf}
    assert_scores(score_arrays(empty, full), one_empty | {"sensitivity": 0, "slice_dice_2d": 0})
    assert_scores(score_arrays(full, empty), one_empty | {"sensitivity": math.nan, "slice_dice_2d": math.nan})
    assert_scores(score_arrays(empty, empty), {"dice": 1, "asd_px": math.nan, "hd95_px": math.nan, "aupr": math.nan})


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slice_dice_excludes_slices_without_label_foreground(axis):
    label, prediction = np.zeros((2, 6, 5, 4), bool)
    label[[1, 3], 1:3, 1] = prediction[[1, 2, 5], 1:5, 1] = True
    masks = (np.moveaxis(mask, 0, axis) for mask in (prediction, label))
    assert_scores(score_arrays(*masks, slice_axis=axis), {"slice_dice_2d": (2 / 3 + 0) / 2})


def test_a_single_slice_is_measured_as_a_2d_image():
    label = np.pad(np.ones((8, 8), bool), 4)
    prediction = np.roll(label, 3, axis=0)
    volume = score_arrays(prediction[:, None], label[:, None], (0.5, 9, 2))
    assert volume["asd_mm"] == pytest.approx(score_arrays(prediction, label, (0.5, 2))["asd_mm"])
    assert volume["label_volume_ml"] == pytest.approx(64 * 9 / 1000)


def test_spacing_comes_from_an_oblique_affine():
    label = torch.zeros(1, 6, 6, 6)
    label[0, 1:3, 1:4, 1:3] = 1
    prediction = label.roll((1, 2), dims=(1, 3))
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xz", [20, 35], degrees=True).as_matrix() * [0.5, 0.7, 3]
    meta_label = MetaTensor(label, affine=affine)
    assert_scores(VolumeMetrics()(prediction, meta_label)[1], score_arrays(prediction[0], label[0], (0.5, 0.7, 3)))


def test_metrics_are_in_pixels_if_the_spacing_is_unknown():
    label = MetaTensor(torch.ones(1, 6, 6, 6), meta={"spacing_known": False})
    assert {"asd_px", "hd95_px", "volume_px"} <= set(VolumeMetrics()(label, label)[1])


def test_one_hot_and_class_indices_score_equally_when_built_from_a_config():
    metrics = ConfigParser({"_target_": "clms_monai.evaluation.VolumeMetrics", "percentile": 90}).get_parsed_content()
    label_maps = torch.from_numpy(np.random.default_rng(0).integers(0, 3, (2, 1, 6, 6)))
    one_hot = [torch.cat([mask == value for value in range(3)]).float() for mask in label_maps]
    scores = metrics(*one_hot)
    assert list(scores) == [1, 2]
    assert "hd90_px" in scores[1]
    assert_scores(scores[2], metrics(*label_maps)[2])


@pytest.mark.parametrize(
    ("prediction", "options", "message"),
    [
        (torch.full((1, 4, 4), 0.7), {}, "threshold"),
        (torch.full((1, 4, 4), 255), {}, "255"),
        (torch.ones(1, 4, 5), {}, r"\(4, 5\)"),
        (torch.ones(1, 1, 4, 4, 4), {}, "decollate_batch"),
        (torch.ones(2, 4, 4), {}, "one-hot"),
        (torch.ones(1, 4, 4), {"spacing": (1, 0)}, "spacing"),
        (torch.ones(1, 4, 4), {"probabilities": torch.ones(2, 4, 4)}, "probabilities"),
        (torch.ones(1, 4, 4), {"probabilities": torch.full((1, 4, 4), math.nan)}, "NaN"),
    ],
)
def test_invalid_inputs_are_rejected(prediction, options, message):
    with pytest.raises(InputError, match=message):
        VolumeMetrics()(prediction, torch.ones(1, 4, 4), **options)


@SEEDED_SETTINGS
@given(draw_mask_pair(), st.integers(0, 2**16))
def test_prediction_at_ignored_voxels_changes_no_metric(pair, seed):
    prediction, label, spacing = pair
    rng = np.random.default_rng(seed)
    ignored = rng.random(label.shape) < 0.3
    probability = rng.random(label.shape)
    options = {"ignore_value": 9, "values": [1]}
    label = np.where(ignored, 9, label)
    expected = score_arrays(prediction, label, spacing, probabilities=torch.from_numpy(probability)[None], **options)
    altered = torch.from_numpy(np.where(ignored, 1, probability))[None]
    assert_scores(score_arrays(prediction ^ ignored, label, spacing, probabilities=altered, **options), expected)


def test_ignored_voxels_are_not_true_negatives():
    scores = score_arrays(np.array([[1, 1, 0, 0, 0]]), np.array([[1, 0, 0, 9, 9]]), ignore_value=9)
    assert_scores(scores, {"specificity": 0.5, "dice": 2 / 3})


def test_boundary_of_the_ignored_region_is_not_a_surface():
    label = np.zeros((12, 12, 3), np.uint8)
    label[3:9, 3:9] = 1
    prediction = np.roll(label, 2, axis=0)
    in_plane = score_arrays(prediction[..., 1], label[..., 1], (1, 1))
    label[..., [0, 2]] = 9
    scores = score_arrays(prediction, label, (1, 1, 1), ignore_value=9)
    assert_scores(scores, {name: in_plane[name] for name in ("asd_mm", "hd95_mm", "surface_dice")})
