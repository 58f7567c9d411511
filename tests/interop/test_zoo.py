"""Bundles like those of the MONAI model zoo give stock MONAI's masks, and adapt."""

import shutil

import nibabel as nib
import nrrd
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import clms_monai
from clms_monai import ModelFolder
from tests.interop import zoo

SINGLE_INPUT_BUNDLES = [
    zoo.write_dints_bundle,
    zoo.write_swin_unetr_bundle,
    zoo.write_pediatric_bundle,
    zoo.write_template_bundle,
    zoo.write_spleen_bundle,
    zoo.write_whole_body_bundle,
    zoo.write_ventricular_bundle,
    zoo.write_prostate_bundle,
]


def import_bundle(bundle):
    return clms_monai.import_model(model=bundle, output=bundle.parent / "model")


def predict_mask(model, data, **options):
    output = clms_monai.predict(model=model, data=data, output=model.parent / "masks", review=False, **options)
    return np.asarray(nib.load(output / "scan.nii.gz").dataobj)


def write_three_sequences(directory):
    paths = [zoo.write_scan(directory / f"sequence_{index}.nii.gz", seed=index) for index in range(3)]
    manifest = directory / "data.csv"
    pd.DataFrame([["scan", *paths]], columns=["case", "image", "image_2", "image_3"]).to_csv(manifest, index=False)
    return paths, manifest


def assert_same_mask(actual, expected):
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(actual, expected)


def assert_adaptation_changes_only_weight_values(model, data):
    """Adapt `model`, and return the new model directory."""
    options = {"site": "new", "steps": 2, "judge": False, "report": False}
    adapted_model = clms_monai.adapt(model=model, data=data, output=model.parent / "adapted", **options)
    original_weights = torch.load(model / "models/model.pt")
    adapted_weights = torch.load(adapted_model / "models/model.pt")
    assert adapted_weights.keys() == original_weights.keys()
    assert not all(torch.equal(adapted_weights[key], original_weights[key]) for key in original_weights)
    return adapted_model


@pytest.mark.parametrize("write_bundle", SINGLE_INPUT_BUNDLES)
def test_mask_equals_stock_monais(tmp_path, write_bundle):
    bundle = write_bundle(tmp_path / "bundle")
    scan = zoo.write_scan(tmp_path / "scan.nii.gz", (20, 16, 6))
    expected = zoo.predict_with_stock_monai(bundle, {"image": scan})[0]
    assert_same_mask(predict_mask(import_bundle(bundle), scan), expected)


@pytest.mark.slow
@pytest.mark.parametrize("write_bundle", SINGLE_INPUT_BUNDLES)
def test_adaptation_changes_the_weights_and_keeps_their_keys(tmp_path, write_bundle):
    model = import_bundle(write_bundle(tmp_path / "bundle"))
    scan = zoo.write_scan(tmp_path / "scan.nii.gz", (21, 15, 7))
    assert_adaptation_changes_only_weight_values(model, scan)


@pytest.mark.parametrize("write_bundle", [zoo.write_brats_bundle, zoo.write_renal_bundle])
def test_bundle_with_overlapping_channels_adapts(tmp_path, write_bundle):
    _, manifest = write_three_sequences(tmp_path)
    model = import_bundle(write_bundle(tmp_path / "bundle"))
    adapted_model = assert_adaptation_changes_only_weight_values(model, manifest)
    assert ModelFolder(adapted_model).metadata.activation == ModelFolder(model).metadata.activation
    expected_values = set(np.unique(predict_mask(model, manifest)))
    shutil.rmtree(tmp_path / "masks")
    assert set(np.unique(predict_mask(adapted_model, manifest, site="new"))) == expected_values


def test_colour_image_mask_equals_stock_monais(tmp_path):
    bundle = zoo.write_endoscopic_bundle(tmp_path / "bundle")
    image_path = tmp_path / "frame.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 30, 3), np.uint8)).save(image_path)
    output = clms_monai.predict(model=import_bundle(bundle), data=image_path, output=tmp_path / "masks", review=False)
    expected = zoo.predict_with_stock_monai(bundle, {"image": image_path})[0].T
    assert_same_mask(np.asarray(Image.open(output / "frame.png")) > 0, expected)


def test_several_input_keys_and_a_sigmoid_background_channel(tmp_path):
    bundle = zoo.write_renal_bundle(tmp_path / "bundle")
    paths, manifest = write_three_sequences(tmp_path)
    model = import_bundle(bundle)
    assert ModelFolder(model).classes == ["gland", "wall"]
    _, gland, wall = zoo.predict_with_stock_monai(bundle, dict(zip(zoo.PHASES, paths, strict=True))) > 0
    smaller_value = 1 if gland.sum() < wall.sum() else 2
    assert_same_mask(predict_mask(model, manifest), np.where(gland & wall, smaller_value, gland + 2 * wall))


def test_painted_regions_keep_their_values(tmp_path):
    bundle = zoo.write_brats_bundle(tmp_path / "bundle")
    paths, manifest = write_three_sequences(tmp_path)
    expected = zoo.predict_with_stock_monai(bundle, {"image": paths})[0]
    assert_same_mask(predict_mask(import_bundle(bundle), manifest), expected)


def test_painted_regions_are_declared_in_nrrd(tmp_path):
    _, manifest = write_three_sequences(tmp_path)
    model = import_bundle(zoo.write_brats_bundle(tmp_path / "bundle"))
    output = clms_monai.predict(model=model, data=manifest, output=tmp_path / "masks", format="nrrd", review=False)
    header = nrrd.read_header(str(next(output.glob("*.nrrd"))))
    values = {header[f"Segment{index}_Name"]: int(header[f"Segment{index}_LabelValue"]) for index in range(3)}
    assert values == {"core": 1, "whole": 2, "enhancing": 4}


def test_painted_regions_are_recorded_with_their_values_and_order(tmp_path):
    metadata = ModelFolder(import_bundle(zoo.write_brats_bundle(tmp_path / "bundle"))).metadata
    assert (metadata.activation, metadata.class_values, metadata.region_order) == ("regions", [1, 2, 4], [1, 0, 2])


def test_scan_is_padded_only_along_axes_that_the_network_cannot_take(tmp_path):
    model = import_bundle(zoo.write_template_bundle(tmp_path / "bundle"))
    assert ModelFolder(model).inference["preprocessing"]["size_divisors"] == [4, 4, 2]
    scan = zoo.write_scan(tmp_path / "scan.nii.gz", (21, 15, 7))
    voxels = nib.load(scan).get_fdata()
    padded = np.pad(voxels, [(0, 3), (0, 1), (0, 1)], constant_values=voxels.min())
    nib.save(nib.Nifti1Image(padded, np.eye(4)), tmp_path / "padded.nii.gz")
    expected = zoo.predict_with_stock_monai(tmp_path / "bundle", {"image": tmp_path / "padded.nii.gz"})
    assert_same_mask(predict_mask(model, scan, probabilities=True), expected[0, :21, :15, :7])


def test_reverse_indexing_gives_the_mask_of_the_transposed_scan(tmp_path):
    stock_config = zoo.create_config()
    config = zoo.create_config()
    config["preprocessing"]["transforms"][0] |= {"reader": "ITKReader", "reverse_indexing": True}
    bundle = zoo.write_bundle(tmp_path / "bundle", config, stock_config=stock_config)
    scan = nib.load(zoo.write_scan(tmp_path / "scan.nii.gz"))
    # ITKReader reverses the array's axes, and leaves the affine as it is.
    nib.save(nib.Nifti1Image(scan.get_fdata().T, scan.affine), tmp_path / "transposed.nii.gz")
    expected = zoo.predict_with_stock_monai(bundle, {"image": tmp_path / "transposed.nii.gz"})[0].T
    assert_same_mask(predict_mask(import_bundle(bundle), tmp_path / "scan.nii.gz", probabilities=True), expected)


def test_label_map_is_resampled_to_the_scan_without_interpolation(tmp_path):
    resize = zoo.pred_step("Resized", spatial_size=[8, 8, 4], mode="trilinear", align_corners=True)
    restore = zoo.pred_step("Resized", spatial_size=[20, 14, 6], mode="trilinear", align_corners=True)
    doubling = zoo.pred_step("Lambdad", func="$lambda x: 10 * x")
    config = zoo.create_config(
        preprocessing=[*zoo.LOAD, zoo.SCALE], postprocessing=[zoo.ARGMAX, doubling, resize, restore]
    )
    model = import_bundle(zoo.write_bundle(tmp_path / "bundle", config))
    assert ModelFolder(model).record["class_values"] == [10, 20]
    assert set(np.unique(predict_mask(model, zoo.write_scan(tmp_path / "scan.nii.gz")))) == {0, 10, 20}


@pytest.mark.slow
def test_colour_image_bundle_adapts(tmp_path):
    model = import_bundle(zoo.write_endoscopic_bundle(tmp_path / "bundle"))
    image_path = tmp_path / "frame.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 30, 3), np.uint8)).save(image_path)
    options = {"site": "new", "steps": 2, "judge": False, "report": False}
    adapted = clms_monai.adapt(model=model, data=image_path, output=tmp_path / "adapted", **options)
    assert [site["name"] for site in ModelFolder(adapted).sites] == ["source", "new"]
