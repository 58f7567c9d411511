"""Overrides are applied or rejected, alike through Python and through MONAI's own workflow."""

import json
import logging
import shutil
import sys

import pytest
import torch
from monai.bundle import ConfigWorkflow

import clms_monai
from clms_monai.bundle.tasks import find_task_bundle
from clms_monai.config.bundle_config import BundleConfig, unwrap_error
from clms_monai.errors import InputError
from tests.tiny_models import ROOT, TINY_MODEL_OPTIONS

PROSTATE = find_task_bundle("prostate")
PATHS = {"data": "scans", "output": "results"}


def initialize_config(runner):
    try:
        runner.initialize()
    except RuntimeError as error:
        raise unwrap_error(error) from None


def prepare_with_python(command, overrides, bundle=PROSTATE):
    config = BundleConfig.load(command, bundle, PATHS | overrides)
    initialize_config(config)
    return config


def prepare_with_monai(command, overrides, bundle=PROSTATE):
    path = bundle / "configs" / ("inference.json" if command == "predict" else f"{command}.json")
    workflow = ConfigWorkflow(str(path), logging_file=False, **PATHS | overrides)
    initialize_config(workflow)
    return workflow.parser["bundle_config"]


@pytest.fixture(params=[prepare_with_python, prepare_with_monai])
def prepare_config(request):
    return request.param


@pytest.fixture(scope="module")
def model(tmp_path_factory, phantoms):
    output = tmp_path_factory.mktemp("untrained") / "model"
    return str(
        clms_monai.train(data=phantoms, site="site_a", output=output, steps=1, batch_size=1, **TINY_MODEL_OPTIONS)
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"preset": "compact", "presets#full#size": 64}, "this run uses presets#compact"),
        ({"recipes#paper#appearance": 0.5}, "this run uses recipes#robust"),
        ({"size": 32, "presets#full#size": 64}, "presets#full#size: would have no effect"),
        ({"steps": 3, "method_def#steps": 5}, "steps: would have no effect"),
        ({"recipe_def": {"scaling": "slice"}}, "recipe_def: cannot be changed"),
        ({"presets#full#sise": 64}, "Did you mean 'size'"),
        ({"setps": 3}, "Did you mean 'steps'"),
    ],
)
def test_train_rejects_unused_overrides(prepare_config, overrides, message):
    with pytest.raises(InputError, match=message):
        prepare_config("train", overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"methods#clms#epochs": 3}, "this run uses methods#clms_plus"),
        ({"presets#compact#generator": [4, 4]}, "presets#compact#generator: would have no effect"),
        ({"method": "clms", "methods#clms#weights#stile": 2}, "Did you mean 'style'"),
        ({"method_def": {"_target_": "clms_monai.Tent"}}, "method_def: cannot be changed"),
    ],
)
def test_adapt_rejects_unused_overrides(prepare_config, model, overrides, message):
    with pytest.raises(InputError, match=message):
        prepare_config("adapt", {"model": model, **overrides})


def test_override_of_the_selected_preset_applies(prepare_config):
    config = prepare_config("train", {"preset": "compact", "presets#compact#size": 72})
    assert config.to_json("size") == {"size": 72}


def test_override_of_the_selected_method_applies(prepare_config, model):
    config = prepare_config("adapt", {"model": model, "method": "fsm", "methods#fsm#lr": 0.5, "steps": 3})
    method = config.parser.get_parsed_content("method_def")
    assert (method.lr, method.steps) == (0.5, 3)


def test_omitted_batch_size_is_left_to_the_method(prepare_config, model):
    assert "batch_size" not in prepare_config("adapt", {"model": model}).to_json("method_def")["method_def"]


def test_override_applies_on_top_of_the_models_inferer(prepare_config, model):
    inferer = prepare_config("predict", {"model": model, "inferer#overlap": 0.5}).to_json("inferer")["inferer"]
    assert (inferer["overlap"], inferer["roi_size"]) == (0.5, 48)


def test_number_sign_in_an_option_stays_text(prepare_config):
    config = prepare_config("train", {"label_map": "#ff0000:1", "site": "ward #2"})
    assert config.to_json("label_map", "site") == {"label_map": "#ff0000:1", "site": "ward #2"}


def copy_bundle(tmp_path, config_name, changes):
    bundle = shutil.copytree(PROSTATE, tmp_path / "bundle")
    path = bundle / "configs" / config_name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return bundle


def test_method_def_edited_in_a_file_is_rejected(prepare_config, model, tmp_path):
    bundle = copy_bundle(tmp_path, "adapt.json", {"method_def": "%methods::tent"})
    with pytest.raises(InputError, match="method_def: cannot be changed"):
        prepare_config("adapt", {"model": model}, bundle)


def test_user_overrides_apply_on_top_of_dimension_overrides(prepare_config, tmp_path):
    table = {"2": {}, "3": {"method_def#chunk": 2, "presets#full#size": 96}}
    bundle = copy_bundle(tmp_path, "train.json", {"dimension_overrides": table})
    config = prepare_config("train", {"spatial_dims": 3, "method_def#chunk": 1}, bundle)
    assert config.to_json("method_def::chunk", "size") == {"method_def::chunk": 1, "size": 96}


def test_job_is_seeded_from_the_seed_option(prepare_config, tmp_path):
    job = ["$torch.rand(1).item()", "@evaluation"]
    bundle = copy_bundle(tmp_path, "evaluate.json", {"job": job})
    config = prepare_config("evaluate", {"predictions": "masks", "seed": 7}, bundle)
    assert config.run_job() == torch.rand(1, generator=torch.Generator().manual_seed(7)).item()


def test_predict_leaves_the_process_unchanged(model, phantoms, tmp_path):
    def capture_state():
        levels = [logging.getLogger(name).level for name in ("", "clms_monai", "monai.bundle.workflows")]
        return torch.get_rng_state().tolist(), list(sys.path), levels

    expected = capture_state()
    clms_monai.predict(model=model, data=phantoms, site="site_b", output=tmp_path / "masks", review=False)
    assert capture_state() == expected


def test_config_of_an_earlier_release_receives_its_options(prepare_config, model, phantoms, tmp_path):
    (tmp_path / "configs").mkdir()
    shutil.copy(ROOT / "tests/config/adapt_0_3.json", tmp_path / "configs/adapt.json")
    config = prepare_config("adapt", {"model": model, "data": str(phantoms), "method": "tent", "seed": 7}, tmp_path)
    adaptation = config.parser.get_parsed_content("adaptation")
    assert adaptation.runner.seed == 7
    assert adaptation.settings["method_def"]["_target_"] == "clms_monai.Tent"
