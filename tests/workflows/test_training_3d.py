"""Training with `spatial_dims=3`, and what its model directory supports."""

import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from monai.bundle import ConfigWorkflow

import clms_monai
from clms_monai import InputError, ModelFolder, NotApplicableError
from clms_monai.engine.trainer import Trainer
from clms_monai.methods import METHODS, get_method_class
from clms_monai.phantoms.pelvis import PHANTOMS
from tests.tiny_models import ROOT, read_file_contents, read_model_record, read_nifti_masks, run_monai_bundle

TINY_3D = {"task": "prostate", "preset": "compact", "spatial_dims": 3, "presets#compact#scan_voxels": 16 * 16 * 8}
CHANNELS = {"in_channels": "@channels", "out_channels": "@out_channels"}
METHODS_3D = [name for name in METHODS if 3 in get_method_class(name).requirements.spatial_dims]


def train(data, output, **options):
    return clms_monai.train(data=data, output=output, **{**TINY_3D, "site": "site_a", "steps": 2, **options})


def read_inference_config(model):
    return json.loads((model / "configs/inference.json").read_text())


def list_targets(compose):
    return [transform["_target_"].removeprefix("clms_monai.") for transform in compose["transforms"]]


def write_case(directory, label):
    """Write a scan that is bright where `label` is not 0, and return its manifest."""
    image = np.random.default_rng(0).random(label.shape, dtype=np.float32) + (label > 0)
    nib.save(nib.Nifti1Image(image, np.diag([2.0, 2.0, 4.0, 1.0])), directory / "image.nii")
    nib.save(nib.Nifti1Image(label, np.diag([2.0, 2.0, 4.0, 1.0])), directory / "label.nii")
    pd.DataFrame([{"case": "a", "site": "site_a", "image": "image.nii", "label": "label.nii"}]).to_csv(
        directory / "manifest.csv", index=False
    )
    return directory / "manifest.csv"


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    """Scans of 32 × 32 × 8 voxels of 5 × 5 × 7 mm."""
    return PHANTOMS.write(tmp_path_factory.mktemp("volumes"), case_count=4, shape=(32, 32, 8))


@pytest.fixture(scope="module")
def model(tmp_path_factory, volumes):
    options = {"steps": 60, "presets#compact#scan_voxels": 20 * 20 * 7, "recipes#robust#appearance": 0}
    return train(volumes, tmp_path_factory.mktemp("model_3d") / "model", **options)


def test_model_segments_an_unseen_case(tmp_path, volumes, model):
    selection = {"data": volumes, "site": "site_a", "split": "test"}
    clms_monai.predict(model=model, output=tmp_path / "masks", **selection)
    cases = clms_monai.evaluate(predictions=tmp_path / "masks", output=tmp_path / "scores", report=False, **selection)
    assert cases["dice"].min() > 0.7


def test_stored_config_holds_the_plan_as_json(model):
    config = read_inference_config(model)
    resample = config["preprocessing"]["transforms"][-1]
    assert (resample["spacing"], resample["shape"]) == ([8, 8, 8], [20, 20, 7])
    assert config["size"] == read_model_record(model)["patch_size"] == [16, 16, 8]
    assert config["network_def"]["strides"] == [[1, 1, 1], [2, 2, 2], [2, 2, 1]]
    assert config["inferer"]["_target_"] == "clms_monai.VolumeWindowInferer"
    assert list_targets(config["postprocessing"]) == ["RestoreGridd", "MostLikelyClassd", "KeepMainComponentd"]


def test_spacing_override_determines_the_patch_and_the_kernels(tmp_path, volumes):
    options = {"task": "prostate", "preset": "compact", "spatial_dims": 3, "recipes#robust#spacing": [5, 5, 14]}
    model = clms_monai.train(data=volumes, output=tmp_path / "model", steps=1, **options)
    config = read_inference_config(model)
    assert config["size"] == [32, 32, 4]
    assert config["network_def"]["kernel_size"][0] == [3, 3, 1]


@pytest.mark.parametrize(
    ("task", "preset", "recipe"),
    [("prostate", "full", "paper"), ("spine", "compact", "paper"), ("cardiac", "compact", "robust")],
)
def test_each_volumetric_task_trains(tmp_path, volumes, task, preset, recipe):
    options = {"task": task, "preset": preset, "recipe": recipe, f"presets#{preset}#scan_voxels": 1000}
    model = clms_monai.train(
        data=volumes, output=tmp_path / "model", spatial_dims=3, classes=["gland"], steps=1, **options
    )
    assert read_model_record(model)["spatial_dims"] == 3


def test_single_number_as_size_is_a_cube(tmp_path, volumes):
    model = train(volumes, tmp_path / "model", **{"presets#compact#size": 8})
    assert read_model_record(model)["patch_size"] == [8, 8, 8]


def test_monai_workflow_trains_the_same_model(tmp_path, volumes):
    options = {"data": str(volumes), "output": str(tmp_path / "actual"), "site": "site_a", "steps": 2}
    options |= {"preset": "compact", "spatial_dims": 3}
    config_file = ROOT / "bundles/clms_prostate/configs/train.json"
    workflow = ConfigWorkflow(str(config_file), workflow_type=None, logging_file=False, **options)
    workflow.initialize()
    workflow.run()
    expected = clms_monai.train(task="prostate", **(options | {"output": tmp_path / "expected"}))
    assert read_file_contents(tmp_path / "actual") == read_file_contents(expected)


def test_lateral_classes_get_no_flips_and_only_connected_ones_are_filtered(tmp_path):
    label = np.zeros((24, 24, 8), np.uint8)
    label[2:8, 9:15, 2:6] = 1
    label[16:22, 9:15, :2] = 2
    label[16:22, 9:15, 6:] = 2
    model = train(write_case(tmp_path, label), tmp_path / "model", classes=["first", "second"])
    config = read_inference_config(model)
    assert read_model_record(model)["flips"] == config["inferer"]["flips"] == []
    assert read_model_record(model)["sites"][0]["settings"]["method_def"]["geometry"]["flips"] == []
    assert config["postprocessing"]["transforms"][-1]["applied_labels"] == [1]


def test_task_of_2d_images_is_refused(tmp_path, volumes):
    with pytest.raises(InputError, match="spatial_dims: this bundle supports 2, not 3"):
        clms_monai.train(task="polyp", data=volumes, output=tmp_path / "model", spatial_dims=3)


def test_single_slice_is_refused_by_file_name(tmp_path):
    manifest = write_case(tmp_path, np.ones((16, 16, 1), np.uint8))
    with pytest.raises(InputError, match=r"image\.nii: is a 2D image .* spatial_dims=3 needs volumes"):
        train(manifest, tmp_path / "model")


@pytest.mark.parametrize(
    ("spatial_dims", "network"),
    [
        (3, {"_target_": "monai.networks.nets.SegResNet", "blocks_down": [1, 1], "blocks_up": [1]}),
        (3, {"_target_": "monai.networks.nets.SegResNetDS", "blocks_down": [1, 1, 1], "dsdepth": 2, "init_filters": 4}),
        (2, {"_target_": "monai.networks.nets.UNet", "channels": [4, 8], "strides": [2]}),
    ],
)
def test_monai_network_trains_and_predicts(tmp_path, volumes, spatial_dims, network):
    network = network | CHANNELS | {"spatial_dims": spatial_dims}
    options = {"task": "prostate", "preset": "compact", "spatial_dims": spatial_dims, "network_def": network}
    model = clms_monai.train(data=volumes, output=tmp_path / "model", steps=2, batch_size=2, **options)
    directory = clms_monai.predict(model=model, data=volumes, site="site_a", split="test", output=tmp_path / "masks")
    assert np.shape(read_nifti_masks(directory)["phantom_a3.nii.gz"]) == (32, 32, 8)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"_target_": "clms_monai.BatesonUNet", **CHANNELS}, "BatesonUNet is a 2D network, and spatial_dims is 3"),
        ({"_target_": "monai.networks.nets.Missing"}, "nets.Missing cannot be built"),
        ({"_target_": "monai.networks.nets.UNet", **CHANNELS}, "nets.UNet cannot be built .*spatial_dims"),
        ({"_target_": "collections.Counter"}, "Counter returns a Counter, not a torch.nn.Module"),
        ({"_target_": "monai.networks.nets.SegResNet", "out_channels": 4}, "SegResNet returns 4 channels"),
        ({"_target_": "monai.networks.nets.BasicUNet"}, "BasicUNet fails on an input of shape"),
        ("SegResNet", "must be a JSON object with a _target_"),
    ],
)
def test_unsuitable_network_is_refused_by_name(tmp_path, volumes, network, message):
    with pytest.raises(InputError, match=f"network_def: .*{message}"):
        train(volumes, tmp_path / "model", **{"presets#compact#network": network})


def test_3d_network_is_refused_in_2d(tmp_path, volumes):
    options = {"task": "prostate", "network_def": {"_target_": "monai.networks.nets.SegResNet"}}
    with pytest.raises(InputError, match="SegResNet is a 3D network, and spatial_dims is 2"):
        clms_monai.train(data=volumes, output=tmp_path / "model", **options)


def test_interrupted_training_resumes_to_the_same_model(tmp_path, volumes, monkeypatch):
    options = {"steps": 4, "training#runner#checkpoint_seconds": 0}
    expected = train(volumes, tmp_path / "uninterrupted", **options)
    run_step = Trainer._run_step
    started_steps = []

    def interrupt_third_step(trainer):
        started_steps.append(trainer.step)
        if len(started_steps) == 3:
            raise KeyboardInterrupt
        run_step(trainer)

    monkeypatch.setattr(Trainer, "_run_step", interrupt_third_step)
    with pytest.raises(KeyboardInterrupt):
        train(volumes, tmp_path / "resumed", **options)
    assert read_file_contents(train(volumes, tmp_path / "resumed", **options)) == read_file_contents(expected)
    assert started_steps == [0, 1, 2, 2, 3]


@pytest.mark.parametrize("method", METHODS_3D)
def test_method_adapts_the_model(tmp_path, volumes, model, method):
    options = {"source_data": volumes} if get_method_class(method).requirements.source else {}
    if method == "fsm":
        options |= {"methods#fsm#images": 2, "methods#fsm#inversion_steps": 1}
    selection = {"data": volumes, "site": "site_b"}
    adapted = clms_monai.adapt(
        model=model, output=tmp_path / "adapted", method=method, steps=2, judge=False, **selection, **options
    )
    directory = clms_monai.predict(model=adapted, output=tmp_path / "masks", split="test", **selection)
    assert np.shape(read_nifti_masks(directory)["phantom_b3.nii.gz"]) == (32, 32, 8)
    assert read_file_contents(adapted)["models/model.pt"] != read_file_contents(model)["models/model.pt"]
    if method == "clms":
        assert read_model_record(adapted)["sites"][-1]["translator"]["spatial_dims"] == 3


def test_method_for_slices_is_refused(tmp_path, volumes, model):
    with pytest.raises(NotApplicableError, match="network is 3D"):
        clms_monai.adapt(model=model, data=volumes, site="site_b", output=tmp_path / "adapted", method="adami")


def test_onnx_export_gives_the_model_logits(tmp_path, model):
    onnxruntime = pytest.importorskip("onnxruntime")
    directory = clms_monai.export(model=model, output=tmp_path / "exported")
    patches = torch.rand(2, 1, 16, 16, 8, generator=torch.Generator().manual_seed(0))
    (logits,) = onnxruntime.InferenceSession(directory / "model.onnx").run(None, {"image": patches.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), ModelFolder(model).network()(patches), atol=1e-4, rtol=0)


def test_stock_monai_gives_the_same_masks(tmp_path, volumes, model):
    expected = clms_monai.predict(model=model, data=volumes, output=tmp_path / "expected")
    moved = shutil.copytree(model, tmp_path / "moved")
    result = run_monai_bundle("configs/inference.json", "--data", volumes, "--output", tmp_path / "actual", cwd=moved)
    assert result.returncode == 0, result.stderr
    assert read_nifti_masks(tmp_path / "actual") == read_nifti_masks(expected)
