"""The options of each run, and the inputs that are rejected before any run starts."""

import pytest

import clms_monai
from clms_monai import InputError
from clms_monai.comparison.run import SOURCE, TARGET
from tests.comparison.factories import create_entry, create_runs
from tests.tiny_models import write_edited_manifest

COMMON_OPTIONS = {"data", "site", "method", "seed"}


@pytest.fixture(scope="module")
def adapted_runs(model_and_data, tmp_path_factory):
    class_names = ("NoopMethod", "LabelMethod", "TagMethod", "SourceMethod", "PartsMethod", "AuxiliaryMethod")
    options = {"auxiliary": model_and_data["data"], "priors": "100", "derive_tags": True, "label_map": "1:1"}
    methods = [create_entry(class_name) for class_name in class_names]
    runs = create_runs(**model_and_data, output=tmp_path_factory.mktemp("out"), methods=methods, **options)
    return {run.name: run for run in runs if run.adapt_options}


@pytest.mark.parametrize(
    ("name", "option_names", "supervision", "split"),
    [
        ("noop", set(), "none", None),
        ("label", {"label_map"}, "target labels", "test"),
        ("tag", {"priors", "derive_tags", "label_map"}, "target tags, size prior", "test"),
        ("source", {"source_data", "source_site"}, "source data", None),
        ("parts", set(), "parts from the source", None),
        ("auxiliary", {"auxiliary"}, "none", None),
    ],
)
def test_requirements_determine_options_supervision_and_split(adapted_runs, name, option_names, supervision, split):
    run = adapted_runs[name]
    assert set(run.adapt_options) == COMMON_OPTIONS | option_names
    assert (run.supervision, run.scorings[TARGET].split) == (supervision, split)


def test_model_is_equipped_only_for_a_method_that_requires_parts(adapted_runs):
    equip_sites = {name: run.equip_options["site"] for name, run in adapted_runs.items() if run.equip_options}
    assert equip_sites == {"parts": "site_a"}


def test_source_is_scored_on_its_test_split_with_the_latest_weights(adapted_runs):
    for run in adapted_runs.values():
        assert (run.site, run.scorings[SOURCE].split, run.scorings[SOURCE].state) == ("site_b", "test", "latest")


def test_tag_method_is_test_only_if_the_data_has_tags(base_options, tmp_path):
    manifest = write_edited_manifest(
        base_options["data"], tmp_path / "tags.csv", lambda table: table.assign(tags="none")
    )
    assert not create_runs(**base_options, methods=[create_entry("TagMethod")])[-1].is_test_only
    assert create_runs(**base_options | {"data": manifest}, methods=[create_entry("TagMethod")])[-1].is_test_only


def test_site_with_unlabelled_training_cases_is_scored_on_its_test_split(base_options, tmp_path):
    def remove_training_labels(table):
        return table.assign(label=table["label"].where(table["split"] == "test"))

    manifest = write_edited_manifest(base_options["data"], tmp_path / "cases.csv", remove_training_labels)
    runs = create_runs(**base_options | {"data": manifest}, methods="clms")
    assert {run.scorings[TARGET].split for run in runs if run.site} == {"test"}


def test_all_problems_are_reported_once_before_any_output(base_options, tmp_path):
    def select_target_without_splits(table):
        return table[table["site"] == "site_b"].drop(columns="split")

    manifest = write_edited_manifest(base_options["data"], tmp_path / "cases.csv", select_target_without_splits)
    methods = [create_entry(name) for name in ("LabelMethod", "SourceMethod", "PartsMethod", "AuxiliaryMethod")]
    methods += ["clms_plu", {"name": "custom", "method": "clms_plus", "options": {"methods#clms#epochs": 1}}]
    options = base_options | {"data": manifest, "methods": methods, "seeds": "0,1", "auxiliary": tmp_path / "absent"}
    with pytest.raises(InputError) as error_info:
        clms_monai.compare(**options)
    for message in (
        "Did you mean 'clms_plus'",
        "site_b has no test split, and label uses target labels",
        "source needs labelled scans of the source site",
        "parts needs labelled scans of the source site",
        "absent: no such file",
        "methods#clms#epochs is not a setting of its method",
    ):
        assert str(error_info.value).count(message) == 1
    assert not base_options["output"].exists()


def test_data_without_a_new_site_is_rejected(base_options, tmp_path):
    manifest = write_edited_manifest(
        base_options["data"], tmp_path / "cases.csv", lambda table: table[table["site"] == "site_a"]
    )
    with pytest.raises(InputError, match="trained on or adapted to all its sites"):
        clms_monai.compare(**base_options | {"data": manifest}, methods="clms")


@pytest.mark.parametrize(
    ("name", "message"),
    [("sites", "no case has the site 'site_c'"), ("source_site", "no case of the source site site_c")],
)
def test_unknown_site_is_rejected(base_options, name, message):
    with pytest.raises(InputError, match=message):
        clms_monai.compare(**base_options, methods="clms", **{name: "site_c"})


@pytest.mark.parametrize(("relative_path", "message"), [(".", "is not empty"), ("notes.txt", "is not a directory")])
def test_output_with_other_content_is_rejected(model_and_data, tmp_path, relative_path, message):
    (tmp_path / "notes.txt").write_text("text")
    with pytest.raises(InputError, match=message):
        clms_monai.compare(**model_and_data, methods="clms", output=tmp_path / relative_path)


def test_output_in_the_model_directory_is_rejected(model_and_data):
    with pytest.raises(InputError, match="is in the model directory"):
        clms_monai.compare(**model_and_data, methods="clms", output=model_and_data["model"] / "out")


@pytest.mark.parametrize(("name", "value"), [("priors", "100"), ("derive_tags", True), ("auxiliary", "more.csv")])
def test_an_option_that_no_method_uses_is_rejected(base_options, name, value):
    with pytest.raises(InputError, match=f"{name}: is not used by any run"):
        create_runs(**base_options, methods=[create_entry("NoopMethod")], **{name: value})


def test_auxiliary_data_for_an_unknown_site_is_rejected(base_options):
    auxiliary = {"site_b": base_options["data"], "site_x": base_options["data"]}
    with pytest.raises(InputError, match="'site_x', which is not a target site"):
        create_runs(**base_options, methods=[create_entry("AuxiliaryMethod")], auxiliary=auxiliary)
