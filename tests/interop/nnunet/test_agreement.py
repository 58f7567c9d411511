"""Masks agree with stock nnU-Net's, on tiny models that it trains and on real ones."""

import json
import pickle

import numpy as np
import pytest
from nnunetv2.postprocessing.remove_connected_components import (
    apply_postprocessing,
    remove_all_but_largest_component_from_segmentation,
)
from scipy.spatial.transform import Rotation

import clms_monai
from tests.interop.nnunet.factories import (
    LABELS,
    REGIONS,
    compute_dice,
    convert_to_safetensors,
    create_configuration,
    create_dataset,
    create_plans,
    predict_with_stock,
    read_array,
    to_old_format,
    to_residual_encoder,
    write_case,
)
from tests.io.factories import PUBLIC_DATA_DIRECTORY

pytestmark = pytest.mark.slow

MIN_DICE = 0.995
FULL_RESOLUTION = create_configuration()
OBLIQUE = np.diag([-1.1, 4.5, -1.3, 1])
OBLIQUE[:3] = Rotation.from_euler("xz", [80, 12], degrees=True).as_matrix() @ OBLIQUE[:3]
TWO_CHANNELS = create_configuration(schemes=["ZScoreNormalization", "CTNormalization"], use_mask_for_norm=[True, False])
LOW_RESOLUTION = {"inherits_from": "3d_fullres", "spacing": [3.5, 2.0, 2.0], "next_stage": "3d_cascade_fullres"}

VARIANTS = {
    "2d": {"plans": create_plans({"2d": create_configuration(patch_size=(16, 24), spacing=(1.0, 1.0))})},
    "3d_lowres_ct": {
        "plans": create_plans(
            {"3d_fullres": create_configuration(schemes=["CTNormalization"]), "3d_lowres": LOW_RESOLUTION},
            reader="NibabelIOWithReorient",
        ),
        "options": {"affine": np.diag([-1.1, -1.3, 2.4, 1])},
    },
    "residual_encoder": {"plans": create_plans({"3d_fullres": to_residual_encoder(FULL_RESOLUTION)})},
    "old_plans": {"plans": create_plans({"3d_fullres": to_old_format(FULL_RESOLUTION)}, reader="NibabelIO")},
    "folds": {"folds": (0, 1)},
    "channels": {"plans": create_plans({"3d_fullres": TWO_CHANNELS}), "dataset": create_dataset(channel_count=2)},
    "regions": {"dataset": create_dataset(REGIONS, regions_class_order=[1, 2])},
    "ignore_label": {"dataset": create_dataset(LABELS | {"ignore": 3})},
    "transposed_anisotropic": {
        "plans": create_plans({"3d_fullres": create_configuration(spacing=(5.0, 1.2, 1.5))}, transpose=(1, 2, 0)),
        "options": {"affine": np.diag([1.1, 4.5, 1.3, 1]), "shape": (30, 12, 26)},
    },
    "oblique_reoriented": {
        "plans": create_plans(
            {"3d_fullres": create_configuration(spacing=(4.0, 1.2, 1.2))}, reader="SimpleITKIOWithReorient"
        ),
        "options": {"affine": OBLIQUE, "shape": (30, 12, 26)},
    },
    "batch_norm_trainer": {"trainer_name": "nnUNetTrainerBN"},
}


def train_and_predict(root, *, plans=None, dataset=None, folds=("all",), options=None, trainer_name="nnUNetTrainer"):
    """Return a trained results directory, the directory of an unseen case, and stock nnU-Net's mask of that."""
    from tests.interop.nnunet.training import train_with_stock

    dataset = dataset or create_dataset()
    options = options or {}
    results = train_with_stock(
        root, plans or create_plans(), dataset, folds=folds, trainer_name=trainer_name, **options
    )
    paths, _ = write_case(root / "imagesTs", channel_count=len(dataset["channel_names"]), **options)
    return results, root / "imagesTs", read_array(predict_with_stock(results, paths, root / "stock.nii.gz", folds))


def predict_mask(results, scans, output):
    clms_monai.predict(model=results, data=scans, output=output, review=False, device="cpu")
    (path,) = output.glob("*.nii.gz")
    return read_array(path)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_agrees_with_stock(tmp_path, variant):
    results, scans, expected = train_and_predict(tmp_path, **VARIANTS[variant])
    assert min(compute_dice(predict_mask(results, scans, tmp_path / "masks"), expected, [0, 1, 2])) >= MIN_DICE


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_and_predict(tmp_path_factory.mktemp("trained"))


@pytest.fixture
def results(trained, tmp_path):
    return trained[0].copy(tmp_path / "results")


def test_pth_checkpoint_agrees_with_stock(trained, results, tmp_path):
    _, scans, expected = trained
    assert min(compute_dice(predict_mask(results, scans, tmp_path / "masks"), expected, [0, 1, 2])) >= MIN_DICE


def test_safetensors_checkpoint_agrees_with_stock(trained, results, tmp_path):
    _, scans, expected = trained
    convert_to_safetensors(results / "fold_all" / "checkpoint_final.pth")
    assert min(compute_dice(predict_mask(results, scans, tmp_path / "masks"), expected, [0, 1, 2])) >= MIN_DICE


def test_postprocessing_agrees_with_stock(trained, results, tmp_path):
    _, scans, unfiltered = trained
    steps = [remove_all_but_largest_component_from_segmentation] * 2
    arguments = [{"labels_or_regions": [np.int64(1), np.int64(2)]}, {"labels_or_regions": np.int64(2)}]
    (results / "postprocessing.pkl").write_bytes(pickle.dumps((steps, arguments)))
    expected = apply_postprocessing(unfiltered, steps, arguments)
    assert compute_dice(unfiltered, expected, [1])[0] < MIN_DICE
    assert min(compute_dice(predict_mask(results, scans, tmp_path / "masks"), expected, [0, 1, 2])) >= MIN_DICE


@pytest.mark.skipif(not PUBLIC_DATA_DIRECTORY.is_dir(), reason="needs the real models")
@pytest.mark.parametrize(("task", "site", "case"), [("abdomen", "ct", "ct00"), ("prostate", "runmc", "Case14")])
def test_real_model_agrees_with_stock(task, site, case):
    results = PUBLIC_DATA_DIRECTORY / "models" / f"nnunet_{task}"
    image = clms_monai.read_image(PUBLIC_DATA_DIRECTORY / task / site / "images" / f"{case}.nii.gz")
    expected = read_array(PUBLIC_DATA_DIRECTORY / "models" / f"nnunet_{task}_masks" / f"{case}.nii.gz")
    values = json.loads((results / "dataset.json").read_text())["labels"].values()
    assert min(compute_dice(clms_monai.load_model(results).predict(image)[0], expected, values)) >= MIN_DICE
