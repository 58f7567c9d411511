"""The bundle of each shipped task, and a custom bundle."""

import json
import re
import shutil
from functools import cache

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch

import clms_monai
from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.bundle.tasks import list_shipped_bundles, read_bundle_config
from clms_monai.demonstration import get_demo_train_options, get_phantom_dataset
from clms_monai.io import find_cases
from clms_monai.phantoms import PHANTOM_MODULES
from clms_monai.workflows.scan_loading import ScanLoader
from tests.config.every_config import run_configs
from tests.tiny_models import ROOT, TINY_MODEL_OPTIONS, read_model_record


@pytest.mark.parametrize("task", list_shipped_bundles())
def test_every_config_runs(tmp_path, task):
    run_configs(task, tmp_path)
    scores = pd.read_csv(tmp_path / "scores" / "cases.csv")
    assert list(scores["class"].unique()) == read_bundle_config(list_shipped_bundles()[task], "train.json")["classes"]
    assert ("asd_mm" in scores) == bool(get_phantom_dataset(task).field_of_view_mm)


def test_every_task_has_phantoms():
    assert set(list_shipped_bundles()) == set(PHANTOM_MODULES)


def test_adapt_configs_differ_only_in_task_and_epochs():
    texts = [(bundle / "configs" / "adapt.json").read_text() for bundle in list_shipped_bundles().values()]
    assert len({re.sub(r'"(task|epochs)": .*', "", text) for text in texts}) == 1


@pytest.fixture(scope="module")
def train_full_network(tmp_path_factory):
    """A cached function that trains a task's full network for one step, and returns the model and its manifest."""

    @cache
    def train_model(task, recipe):
        directory = tmp_path_factory.mktemp(task)
        manifest = get_phantom_dataset(task).write(directory, case_count=1)
        options = {"site": get_phantom_dataset(task).sites[0], "steps": 1, "batch_size": 2, "presets#full#size": 32}
        model = clms_monai.train(task=task, data=manifest, recipe=recipe, output=directory / "model", **options)
        return model, manifest

    return train_model


@pytest.mark.parametrize(
    ("task", "recipe", "expected"),
    [
        ("spine", "paper", {"areas": [1448]}),
        ("cardiac", "paper", {"shares": [0.0676, 0.0762, 0.0685, 0.0565]}),
        ("cardiac", "robust", {}),
    ],
)
def test_only_the_paper_recipe_stores_the_published_priors(train_full_network, task, recipe, expected):
    model, _ = train_full_network(task, recipe)
    assert read_model_record(model)["summary"]["priors"] == expected


@pytest.mark.parametrize(("task", "recipe"), [("spine", "paper"), ("cardiac", "paper"), ("cardiac", "robust")])
def test_full_network_has_the_published_widths(train_full_network, task, recipe):
    model, _ = train_full_network(task, recipe)
    assert ModelFolder(model).inference["network_def"]["widths"] == [32, 64, 128, 256]


def test_sagittal_spine_scan_is_resliced_axially(train_full_network):
    model, manifest = train_full_network("spine", "paper")
    stored_model = ModelFolder(model)
    loader = ScanLoader(stored_model.load_model(stored_model.metadata.sites[0]))
    (scan,) = loader.load_images(find_cases(manifest)[:1])
    assert scan.slice_count == 32  # the scan has 16 sagittal slices


def test_custom_classes_disable_the_label_map_and_priors_of_the_task(tmp_path):
    manifest = get_phantom_dataset("cardiac").write(tmp_path, case_count=1)
    label_path = tmp_path / "labels" / "phantom_a0.nii"
    label = nib.load(label_path)
    class_indices = np.searchsorted([0, 205], label.get_fdata()).astype(np.uint8)
    nib.save(nib.Nifti1Image(class_indices, label.affine), label_path)
    options = {**get_demo_train_options("cardiac"), "steps": 1, "classes": "myocardium,blood"}
    metadata = read_model_record(clms_monai.train(data=manifest, site="mr", output=tmp_path / "model", **options))
    assert metadata["classes"] == ["myocardium", "blood"]
    assert metadata["label_map"] is None
    assert metadata["summary"]["priors"] == {}


def test_reordered_classes_disable_the_label_map_of_the_task(tmp_path):
    options = {
        **get_demo_train_options("cardiac"),
        "classes": "aorta,left_ventricle,left_atrium,myocardium",
        "site": "mr",
    }
    with pytest.raises(clms_monai.InputError, match="has the value 205"):
        clms_monai.train(
            data=get_phantom_dataset("cardiac").write(tmp_path, case_count=1), output=tmp_path / "model", **options
        )


@pytest.mark.parametrize(("task", "out_channels", "expected_class"), [("spine", 1, None), ("cardiac", 5, 4)])
def test_weights_are_imported_with_the_label_map_of_the_task(tmp_path, task, out_channels, expected_class):
    torch.save(clms_monai.BatesonUNet(out_channels=out_channels).state_dict(), tmp_path / "weights.pt")
    config = tmp_path / "network.json"
    config.write_text(json.dumps({"network_def": {"_target_": "clms_monai.BatesonUNet", "out_channels": out_channels}}))
    model = clms_monai.import_model(model=tmp_path / "weights.pt", config=config, task=task, output=tmp_path / "model")
    assert (read_model_record(model)["label_map"] or {}).get("820") == expected_class


def test_custom_task_needs_only_configs_and_only_for_training(tmp_path, phantoms):
    """Follows the instructions of docs/tasks.md."""
    bundle = shutil.copytree(ROOT / "bundles" / "clms_prostate", tmp_path / "clms_bladder")
    config = read_bundle_config(bundle, "train.json")
    config["classes"] = ["bladder"]
    config["training"]["facts"]["task"] = "bladder"
    (bundle / "configs" / "train.json").write_text(json.dumps(config))
    assert not list(bundle.rglob("*.py"))
    options = {**TINY_MODEL_OPTIONS, "task": bundle, "steps": 2}
    model = clms_monai.train(data=phantoms, site="site_a", output=tmp_path / "model", **options)
    shutil.rmtree(bundle)
    target_options = {"data": phantoms, "site": "site_b"}
    model = clms_monai.adapt(model=model, steps=2, report=False, output=tmp_path / "adapted", **target_options)
    mask_directory = clms_monai.predict(model=model, output=tmp_path / "masks", **target_options)
    scores = clms_monai.evaluate(predictions=mask_directory, report=False, output=tmp_path / "scores", **target_options)
    assert read_model_record(model)["task"] == "bladder"
    assert set(scores["class"]) == {"bladder"}


@pytest.mark.slow
@pytest.mark.parametrize("task", sorted(set(PHANTOM_MODULES) - {"prostate"}))
def test_adaptation_improves_the_scores_of_the_demo(tmp_path, task):
    dice = clms_monai.demo(task=task, output=tmp_path)["dice"]
    assert dice["after"] > dice["before"] + 0.05
    if task == "fundus":
        auc = pd.read_csv(tmp_path / "evaluation" / "plus_summary.csv").set_index("model")["auc"]
        assert auc["after"] > auc["before"] + 0.05
