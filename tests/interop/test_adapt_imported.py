"""Adaptation of imported 3D bundles whose hand-set weights threshold the intensity, so that right masks are known."""

import nibabel as nib
import numpy as np
import pytest
import torch

import clms_monai
from clms_monai import Cohort, InputError, ModelFolder
from clms_monai.bundle.site_router import SiteRouter
from clms_monai.data.cache import TensorCache
from clms_monai.io.formats.seg_nrrd import write_seg_nrrd
from clms_monai.workflows.method_inputs import MethodInputs
from tests.interop import zoo
from tests.io.factories import AXIS_ALIGNED_AFFINE, write_nifti_file

SHAPE = (24, 24, 8)
LEVEL_STEP = 40
# The BraTS mask value of each intensity level: the background, and the whole, core and enhancing regions.
BRATS_VALUES = np.array([0, 2, 1, 4], np.uint8)
BRATS_NAMES = {"channel_def": {"0": "core", "1": "whole", "2": "enhancing"}}
BRATS_PAINTING = zoo.pred_step("Lambdad", func=zoo.BRATS_LABELS)
NETWORK_SCRIPT = f"""
import torch
from torch import nn


class Thresholds(nn.Sequential):
    def __init__(self, levels, mean, std):
        super().__init__(nn.Conv3d(1, 1, 1, bias=False), nn.BatchNorm3d(1), nn.Conv3d(1, len(levels), 1))
        nn.init.ones_(self[0].weight)
        self[1].running_mean.fill_(mean)
        self[1].running_var.fill_(std**2)
        nn.init.constant_(self[2].weight, std / 4)
        self[2].bias.data = (mean - {LEVEL_STEP} * (torch.tensor(levels) - 0.5)) / 4
"""


def create_levels(level_count):
    """Return nested boxes with the values 1 to `level_count`."""
    levels = np.zeros(SHAPE, np.uint8)
    for level in range(1, level_count + 1):
        margin = 1 + 3 * level
        levels[margin:-margin, margin:-margin, 1:-1] = level
    return levels


def write_scan(path, levels, offset=0):
    noise = np.random.default_rng(0).normal(0, 3, SHAPE)
    return write_nifti_file(path, (float(LEVEL_STEP) * levels + noise + offset).astype(np.float32))


def import_threshold_model(directory, channel_levels, pred_format, final_steps=()):
    """Import a bundle whose sigmoid channel n segments the voxels of at least the level `channel_levels[n]`."""
    source_scan = float(LEVEL_STEP) * create_levels(len(channel_levels))
    network = {"_target_": "scripts.network.Thresholds", "levels": channel_levels}
    network |= {"mean": source_scan.mean(), "std": source_scan.std()}
    config = zoo.create_config(network, zoo.LOAD, [zoo.SIGMOID, zoo.THRESHOLD, *final_steps])
    config["inferer"]["roi_size"] = SHAPE
    bundle = zoo.write_bundle(directory / "bundle", config, pred_format, files={"scripts/network.py": NETWORK_SCRIPT})
    return clms_monai.import_model(model=bundle, output=directory / "model")


def predict_mask(model, scan_path):
    output = clms_monai.predict(model=model, data=scan_path, site="new", output=f"{model}_masks", review=False)
    return np.asarray(nib.load(output / scan_path.name).dataobj)


def adapt(model, scan_path, **options):
    output = model.with_name("adapted")
    return clms_monai.adapt(model=model, data=scan_path, site="new", output=output, report=False, **options)


def load_correction(model, scan_path, corrections):
    router = SiteRouter(ModelFolder(model), torch.device("cpu"))
    requirements = clms_monai.CLMSPlus.requirements
    inputs = MethodInputs(corrections=corrections).load_inputs(
        requirements, router, Cohort(data=scan_path), TensorCache()
    )
    return inputs.scans[0].label[0].numpy()


@pytest.fixture
def box_model(tmp_path):
    return import_threshold_model(tmp_path, [1], {"channel_def": {"0": "box"}})


@pytest.fixture
def brats_model(tmp_path):
    return import_threshold_model(tmp_path, [2, 1, 3], BRATS_NAMES, [BRATS_PAINTING])


@pytest.mark.parametrize("method", ["adabn", "clms_plus"])
def test_adaptation_reduces_the_error_after_an_intensity_shift(tmp_path, box_model, method):
    expected = create_levels(1)
    scan_path = write_scan(tmp_path / "scan.nii.gz", expected, offset=-25)
    assert np.mean(predict_mask(box_model, scan_path) != expected) > 0.3
    adapted_model = adapt(box_model, scan_path, method=method, steps=10)
    assert np.mean(predict_mask(adapted_model, scan_path) != expected) < 0.01


def test_judge_keeps_a_model_that_is_already_right(tmp_path, box_model):
    expected = create_levels(1)
    scan_path = write_scan(tmp_path / "scan.nii.gz", expected)
    adapted_model = adapt(box_model, scan_path, steps=10)
    assert ModelFolder(adapted_model).sites[-1]["outcome"].startswith("The unadapted model was kept")
    np.testing.assert_array_equal(predict_mask(adapted_model, scan_path), expected)


@pytest.mark.parametrize("final_steps", [[BRATS_PAINTING], []], ids=["regions", "sigmoid"])
def test_overlapping_regions_survive_adaptation(tmp_path, final_steps):
    model = import_threshold_model(tmp_path, [2, 1, 3], BRATS_NAMES, final_steps)
    levels = create_levels(3)
    scan_path = write_scan(tmp_path / "scan.nii.gz", levels)
    options = {"steps": 30, "judge": False, "methods#clms_plus#optimizer#lr": 0.05}
    adapted_model = clms_monai.load_model(adapt(model, scan_path, **options))
    image = adapted_model.preprocess(clms_monai.read_image(scan_path)).image
    core, whole, enhancing = (adapted_model.infer(image).logits > 0).numpy()
    assert not torch.equal(adapted_model.network[2].bias, ModelFolder(model).network()[2].bias)
    for level, region in enumerate([whole, core, enhancing], start=1):
        assert np.mean(region != (levels >= level)) < 0.01
    assert np.mean((whole & core & enhancing)[levels == 3]) > 0.95


def test_adapted_model_keeps_the_bundles_mask_values(tmp_path, brats_model):
    levels = create_levels(3)
    scan_path = write_scan(tmp_path / "scan.nii.gz", levels)
    mask = predict_mask(adapt(brats_model, scan_path, steps=2, judge=False), scan_path)
    np.testing.assert_array_equal(mask, BRATS_VALUES[levels])


def test_correction_with_the_bundles_mask_values_gives_class_indices(tmp_path, brats_model):
    scan_path = write_scan(tmp_path / "scan.nii.gz", create_levels(3))
    corrected_levels = np.roll(create_levels(3), 2, axis=0)
    write_nifti_file(tmp_path / "corrections/scan.nii.gz", BRATS_VALUES[corrected_levels])
    label = load_correction(brats_model, scan_path, tmp_path / "corrections")
    np.testing.assert_array_equal(label, np.array([0, 2, 1, 3])[corrected_levels])


def test_copied_prediction_with_the_bundles_mask_values_is_not_a_correction(tmp_path, brats_model):
    scan_path = write_scan(tmp_path / "scan.nii.gz", create_levels(3))
    write_nifti_file(tmp_path / "corrections/scan.nii.gz", predict_mask(brats_model, scan_path))
    with pytest.raises(InputError, match="1 masks are unmodified predictions"):
        adapt(brats_model, scan_path, corrections=tmp_path / "corrections")


@pytest.mark.parametrize(("segment_name", "expected_fraction"), [("ignore", 1), ("background", 0)])
def test_ignored_part_of_a_correction_is_not_learnt_as_background(tmp_path, box_model, segment_name, expected_fraction):
    box = create_levels(1)
    scan_path = write_scan(tmp_path / "scan.nii.gz", box)
    (tmp_path / "corrections").mkdir()
    write_seg_nrrd(tmp_path / "corrections/scan.seg.nrrd", 2 * box, AXIS_ALIGNED_AFFINE, {1: "box", 2: segment_name})
    options = {"steps": 30, "judge": False, "methods#clms_plus#optimizer#lr": 0.5}
    mask = predict_mask(adapt(box_model, scan_path, corrections=tmp_path / "corrections", **options), scan_path)
    assert mask[box == 1].mean() == pytest.approx(expected_fraction, abs=0.05)
