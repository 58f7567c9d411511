"""The commands on an nnU-Net results directory."""

import json
import tempfile

import numpy as np
import pytest
import torch

import clms_monai
from clms_monai.cli import main
from clms_monai.errors import InputError
from clms_monai.interop.nnunet import library
from tests.interop.nnunet.factories import (
    create_configuration,
    create_dataset,
    create_plans,
    read_array,
    write_case,
    write_results,
)


@pytest.fixture
def results(tmp_path):
    return write_results(tmp_path / "Dataset001_Tiny" / "nnUNetTrainer__nnUNetPlans__3d_fullres", folds=(0, 1, 2))


@pytest.fixture
def scans(tmp_path):
    for seed in range(2):
        write_case(tmp_path / "scans", seed)
    return tmp_path / "scans"


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.suffix in (".gz", ".pt")}


def test_selected_folds_become_an_ensemble(results, tmp_path):
    assert main(["import", "--model", str(results), "--folds", "0,2", "--output", str(tmp_path / "model")]) == 0
    network = clms_monai.load_model(tmp_path / "model").network
    assert isinstance(network, clms_monai.Ensemble)
    for member, fold in zip(network.members, [0, 2], strict=True):
        expected = clms_monai.load_model(results / f"fold_{fold}").network
        torch.testing.assert_close(member.state_dict(), expected.state_dict())


def test_model_directory_holds_no_path(results, tmp_path):
    model = clms_monai.import_model(model=results, output=tmp_path / "model")
    assert not [path for path in model.rglob("*.*") if tmp_path.name.encode() in path.read_bytes()]


def test_bundle_options_are_rejected(results, tmp_path):
    with pytest.raises(InputError, match="is an nnU-Net model, so classes would not be used"):
        clms_monai.import_model(model=results, output=tmp_path / "model", classes="a,b")


def test_direct_prediction_resumes_and_leaves_no_import(results, scans, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    output = clms_monai.predict(model=results.parent, data=scans, output=tmp_path / "masks")
    removed_mask, kept_mask = sorted(output.glob("*.nii.gz"))
    expected = read_array(removed_mask)
    modification_time = kept_mask.stat().st_mtime_ns
    removed_mask.unlink()
    clms_monai.predict(model=results, data=scans, output=output)
    assert np.array_equal(read_array(removed_mask), expected)
    assert kept_mask.stat().st_mtime_ns == modification_time
    assert not list((tmp_path / "temporary").glob(".clms-import-*"))


@pytest.mark.parametrize("patch_size", [(16, 24), (8, 16, 24)])
def test_direct_adaptation_is_repeatable(scans, tmp_path, patch_size):
    configuration = create_configuration(patch_size=patch_size, spacing=(3.0, 1.5, 1.5)[-len(patch_size) :])
    results = write_results(tmp_path / "results", create_plans({"any": configuration}))
    options = {"model": results, "data": scans, "output": tmp_path / "adapted", "method": "tent", "steps": 2}
    output = clms_monai.adapt(**options, report=False)
    modification_times = get_modification_times(output)
    clms_monai.adapt(**options, report=False)
    assert get_modification_times(output) == modification_times
    assert json.loads((output / "configs/model.json").read_text())["nnunet"]["folds"] == ["all"]


def test_default_method_adapts_an_ensemble(results, scans, tmp_path):
    output = clms_monai.adapt(model=results, data=scans, output=tmp_path / "adapted", steps=2, judge=False)
    image = clms_monai.read_image(min(scans.iterdir()))
    assert clms_monai.load_model(output).predict(image).shape == image.shape


def test_regions_are_painted_with_their_values(tmp_path):
    dataset = create_dataset({"background": 0, "whole": [1, 2], "core": 1}, regions_class_order=[2, 1])
    model = clms_monai.load_model(write_results(tmp_path / "results", dataset=dataset))
    scan = model.preprocess(torch.rand(1, 4, 1, 1))
    output = model.infer(scan.image)
    output.logits[:, 0, :, 0] = torch.tensor([[-1.0, 1, 1, -1], [-1, -1, 1, 1]])
    assert model.postprocess(output).flatten().tolist() == [0, 1, 2, 2]
    assert model.restore(scan, output).labels.flatten().tolist() == [0, 2, 1, 1]


def test_stored_model_without_the_package_names_the_extra(results, tmp_path, monkeypatch):
    model = clms_monai.import_model(model=results, output=tmp_path / "model")
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"clms-monai\[nnunet\]"):
        clms_monai.load_model(model)


def test_loading_leaves_the_random_state_unchanged(results):
    expected = torch.get_rng_state()
    clms_monai.load_model(results)
    assert torch.equal(torch.get_rng_state(), expected)


def test_mirroring_can_be_disabled(scans, tmp_path):
    mirrored = write_results(tmp_path / "mirrored", inference_allowed_mirroring_axes=(0, 1, 2))
    options = {"data": scans, "review": False, "report": False}
    actual = clms_monai.predict(model=mirrored, output=tmp_path / "actual", **options, **{"inferer#mirror_axes": []})
    expected = clms_monai.predict(model=write_results(tmp_path / "plain"), output=tmp_path / "expected", **options)
    assert np.array_equal(read_array(actual / "case0_0000.nii.gz"), read_array(expected / "case0_0000.nii.gz"))
