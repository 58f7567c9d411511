"""Model directories that a release wrote give that release's outputs, voxel by voxel."""

import json

import numpy as np
import pytest
import torch

import clms_monai
from tests.bundle.stored import RELEASES, decode_outputs, read_description, read_outputs, rebuild_model, write_scan
from tests.tiny_models import run_monai_bundle

NAMES = sorted(path.stem for path in RELEASES.glob("*.json"))
STATES = [(name, site) for name in NAMES for site in read_description(name)["expected"]]
# `predict` computes in bfloat16 on hardware that has it. The expected outputs were computed in float32.
USES_BFLOAT16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
PROBABILITY_TOLERANCE = 0.05 if USES_BFLOAT16 else 0.002
MIN_MASK_AGREEMENT = 0.97 if USES_BFLOAT16 else 0.998


@pytest.fixture
def scan(tmp_path):
    return write_scan(tmp_path / "scan.nii.gz")


def predict_site(model, scan, site, output):
    options = {"site": site, "probabilities": True, "review": False, "device": "cpu"}
    return clms_monai.predict(model=model, data=scan, output=output, **options)


def assert_released_outputs(output, name, site):
    expected_mask, expected_probabilities = decode_outputs(read_description(name)["expected"][site])
    mask, probabilities = read_outputs(output)
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=PROBABILITY_TOLERANCE, rtol=0)
    assert (mask == expected_mask).mean() >= MIN_MASK_AGREEMENT


@pytest.mark.parametrize(("name", "site"), STATES)
def test_predict_gives_the_released_outputs(tmp_path, scan, name, site):
    model = rebuild_model(read_description(name), tmp_path / "model")
    assert_released_outputs(predict_site(model, scan, site, tmp_path / "masks"), name, site)


@pytest.mark.parametrize("name", ["format_1", "format_3_imported_softmax", "format_3_imported_regions"])
def test_adapting_upgrades_the_format_and_keeps_the_stored_sites(tmp_path, scan, name):
    description = read_description(name)
    model = rebuild_model(description, tmp_path / "model")
    options = {"site": "new", "method": "clms_plus", "steps": 1, "judge": False, "report": False}
    adapted = clms_monai.adapt(model=model, data=scan, output=tmp_path / "adapted", **options)
    assert json.loads((adapted / "configs/model.json").read_text())["format_version"] > 3
    for site in description["expected"]:
        assert_released_outputs(predict_site(adapted, scan, site, tmp_path / site), name, site)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_stored_inference_config_gives_the_released_outputs_under_stock_monai(tmp_path, scan, name):
    description = read_description(name)
    model = rebuild_model(description, tmp_path / "model")
    site = "site_b" if "site_b" in description["expected"] else "source"
    options = ["--site", site, "--probabilities", True, "--device", "cpu", "--output", tmp_path / "masks"]
    result = run_monai_bundle("configs/inference.json", "--data", scan, *options, cwd=model)
    assert result.returncode == 0, result.stderr
    assert_released_outputs(tmp_path / "masks", name, site)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_stored_adapt_config_runs_under_stock_monai(tmp_path, scan, name):
    model = rebuild_model(read_description(name), tmp_path / "model")
    options = ["--data", scan, "--site", "new", "--steps", 1, "--output", tmp_path / "adapted"]
    result = run_monai_bundle("configs/adapt.json", *options, cwd=model)
    assert result.returncode == 0, result.stderr
    assert clms_monai.ModelFolder(tmp_path / "adapted").sites[-1]["name"] == "new"
