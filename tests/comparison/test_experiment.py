"""Experiment files and options."""

import json
import re

import pytest
from monai.bundle import ConfigParser

from clms_monai import InputError
from clms_monai.bundle.tasks import find_task_bundle
from clms_monai.comparison.experiment import Entry, read_experiment
from clms_monai.config.keys import validate_key
from clms_monai.methods import METHODS
from tests.tiny_models import ROOT

CUSTOM_ENTRY = {
    "name": "custom",
    "method": "clms",
    "options": {"steps": "9", "auxiliary": "more", "methods#clms#epochs": 2},
}


def write_experiment(tmp_path, **content):
    path = tmp_path / "study" / "experiment.json"
    path.parent.mkdir()
    path.write_text(json.dumps({"model": "model", "data": "../a.csv", "methods": ["clms", CUSTOM_ENTRY], **content}))
    return path


def test_paths_of_the_file_are_relative_to_its_directory(tmp_path):
    path = write_experiment(tmp_path, auxiliary={"x": "x.csv"})
    experiment = read_experiment({"experiment": path, "output": "out"})
    assert experiment.model == path.parent / "model"
    assert experiment.auxiliary == {"x": path.parent / "x.csv"}
    assert str(experiment.output) == "out"


def test_options_override_only_the_values_that_they_set(tmp_path):
    path = write_experiment(tmp_path, seeds=[1, 2], steps=5)
    experiment = read_experiment({"experiment": path, "output": "out", "steps": 7})
    assert (experiment.seeds, experiment.steps) == ([1, 2], 7)


def test_method_names_select_the_entries_of_the_file(tmp_path):
    path = write_experiment(tmp_path)
    experiment = read_experiment({"experiment": path, "output": "out", "methods": "unadapted,custom,tent"})
    options = {"steps": 9, "auxiliary": path.parent / "more", "methods#clms#epochs": 2}
    assert experiment.methods == [
        Entry(name="custom", method="clms", options=options),
        Entry(name="tent", method="tent"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"seed": 1}, "Did you mean 'seeds'"),
        ({"seeds": [1, 1]}, "distinct numbers"),
        ({"methods": ["clms", "CLMS"]}, "listed twice"),
        ({"methods": [3]}, "must be a name"),
        ({"methods": [{"method": "clms", "option": {}}]}, "Did you mean 'options'"),
        ({"methods": [{"method": "clms", "options": {"seed": 1}}]}, "cannot set 'seed'"),
        ({"methods": [{"method": "clms", "name": "unadapted"}]}, "is reserved for the model"),
        ({"reference": "tent"}, "Unknown reference 'tent'"),
    ],
)
def test_error_names_the_invalid_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"experiment.json: .*{message}"):
        read_experiment({"experiment": write_experiment(tmp_path, **content), "output": "out"})


def test_missing_options_are_named():
    with pytest.raises(InputError, match="needs model and methods"):
        read_experiment({"data": "a.csv", "output": "out"})


def test_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="missing.json: cannot be read"):
        read_experiment({"experiment": tmp_path / "missing.json"})


def test_malformed_json_is_named(tmp_path):
    (tmp_path / "malformed.json").write_text("{")
    with pytest.raises(InputError, match="malformed.json: is not valid JSON"):
        read_experiment({"experiment": tmp_path / "malformed.json"})


def assert_valid_entries(experiment, task):
    config = ConfigParser.load_config_file(find_task_bundle(task) / "configs" / "adapt.json")
    for entry in experiment.methods:
        assert entry.method in METHODS
        for key in entry.options:
            validate_key(key, config)


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*.json")), ids=lambda path: path.stem)
def test_shipped_experiment_names_existing_methods_and_settings(path):
    experiment = read_experiment({"experiment": path, "output": "out"})
    assert_valid_entries(experiment, experiment.model.parent.name)


def test_documented_experiment_names_existing_methods_and_settings(tmp_path):
    json_blocks = re.findall(r"```json\n(.*?)```", (ROOT / "docs/comparing.md").read_text(), re.DOTALL)
    (tmp_path / "experiment.json").write_text(json_blocks[0])
    assert_valid_entries(read_experiment({"experiment": tmp_path / "experiment.json", "output": "out"}), "prostate")
