"""Plus disease: from the manifest's column to the table and the report."""

import pandas as pd
import pytest

import clms_monai
from clms_monai import InputError
from clms_monai.cli import main
from clms_monai.demonstration import get_demo_train_options, get_phantom_dataset
from tests.tiny_models import read_file_contents, read_model_record, write_edited_manifest

OPTIONS = {
    **get_demo_train_options("fundus"),
    "presets#compact#size": 32,
    "steps": 4,
    "batch_size": 2,
    "site": "camera_a",
}


def run_classify_command(model, data, output):
    assert main(["classify", f"--model={model}", f"--data={data}", f"--output={output}"]) == 0
    return output


@pytest.fixture(scope="module")
def retinas(tmp_path_factory):
    return get_phantom_dataset("fundus").write(tmp_path_factory.mktemp("retinas"), case_count=16, shape=(32, 32))


@pytest.fixture(scope="module")
def model(tmp_path_factory, retinas):
    """A model from images of which four have a vessel label, and all but one a diagnosis."""

    def remove_annotations(table):
        return table.assign(label=table["label"][:4], plus=table["plus"][1:])

    directory = tmp_path_factory.mktemp("plus")
    data = write_edited_manifest(retinas, directory / "data.csv", remove_annotations)
    return clms_monai.train(data=data, output=directory / "model", **OPTIONS)


@pytest.fixture(scope="module")
def predictions(tmp_path_factory, retinas, model):
    return run_classify_command(model, retinas, tmp_path_factory.mktemp("classified"))


def test_network_uses_the_labelled_images_and_classifier_the_diagnosed_ones(model):
    assert read_model_record(model)["sites"][0]["cases"] == 4
    assert read_model_record(model)["classifier"]["cases"] == 11


def test_adaptation_keeps_the_classifier_and_its_threshold(tmp_path, retinas, model):
    data = write_edited_manifest(retinas, tmp_path / "data.csv", lambda table: table.assign(plus="never read"))
    options = {"data": data, "site": "camera_b", "steps": 2, "judge": False, "report": False}
    adapted_model = clms_monai.adapt(model=model, output=tmp_path / "adapted", **options)
    assert read_file_contents(adapted_model)["models/model.pt"] != read_file_contents(model)["models/model.pt"]
    assert (
        read_file_contents(adapted_model)["models/classifier.pt"] == read_file_contents(model)["models/classifier.pt"]
    )
    assert read_model_record(adapted_model)["classifier"] == read_model_record(model)["classifier"]


def test_table_applies_the_stored_threshold(model, predictions):
    table = pd.read_csv(predictions / "plus.csv")
    assert len(table) == 32
    assert (
        table["plus"].tolist() == (table["probability"] >= read_model_record(model)["classifier"]["threshold"]).tolist()
    )


def test_repeated_classification_changes_nothing(retinas, model, predictions):
    expected = read_file_contents(predictions)
    assert read_file_contents(run_classify_command(model, retinas, predictions)) == expected


@pytest.mark.parametrize("label_count", [3, 0])
def test_diagnoses_are_scored_with_or_without_labels(tmp_path, retinas, predictions, label_count):
    data = write_edited_manifest(
        retinas, tmp_path / "data.csv", lambda table: table.assign(label=table["label"][:label_count])
    )
    output = tmp_path / "scores"
    clms_monai.evaluate(predictions=[predictions, predictions], names="a,b", data=data, output=output)
    case_counts = pd.read_csv(output / "plus_summary.csv").groupby("site")["cases"].first()
    assert case_counts.to_dict() == {"all sites": 32, "camera_a": 16, "camera_b": 16}
    assert set(pd.read_csv(output / "plus_comparisons.csv")["change"]) == {0}
    page = (output / "report.html").read_text()
    assert "ROC curves" in page
    assert ("Overlays" in page) == (output / "cases.csv").exists() == bool(label_count)


def test_image_with_neither_label_nor_diagnosis_is_rejected(tmp_path, retinas, predictions):
    data = write_edited_manifest(
        retinas, tmp_path / "data.csv", lambda table: table[:3].assign(label=None, plus=[0, 1, None])
    )
    with pytest.raises(InputError, match="no label to score against: phantom_a2"):
        clms_monai.evaluate(predictions=predictions, data=data, output=tmp_path / "scores")


@pytest.mark.parametrize(("value", "message"), [("pre-plus", "must be 1, 0 or empty"), (0, "with plus 1 and")])
def test_unusable_diagnoses_are_rejected(tmp_path, retinas, value, message):
    data = write_edited_manifest(retinas, tmp_path / "data.csv", lambda table: table.assign(plus=value))
    with pytest.raises(InputError, match=message):
        clms_monai.train(data=data, output=tmp_path / "model", **OPTIONS)


def test_model_without_a_classifier_is_rejected(tmp_path, retinas, source_model):
    with pytest.raises(InputError, match="has no classifier"):
        clms_monai.classify(model=source_model, data=retinas, output=tmp_path)
