"""A method's inputs other than the site's scans: source data, tags, priors and parts."""

import re
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

import clms_monai
from clms_monai import Cohort, InputError, ModelFolder
from clms_monai.bundle.site_router import SiteRouter
from clms_monai.data.cache import TensorCache
from clms_monai.io import find_cases
from clms_monai.workflows.method_inputs import MethodInputs
from tests.tiny_models import ROOT, TINY_MODEL_OPTIONS, read_file_contents, read_model_record, write_edited_manifest


@pytest.fixture
def adapt(tmp_path, phantoms, source_model):
    def run_adaptation(method, **options):
        defaults = {"model": source_model, "data": phantoms, "output": tmp_path / method, "steps": 2, "report": False}
        return clms_monai.adapt(method=method, site="site_b", batch_size=2, **defaults | options)

    return run_adaptation


@pytest.fixture
def missing_labels(tmp_path, phantoms):
    """A manifest whose label files exist only for the source site."""

    def replace_target_labels(table):
        return table.assign(label=table["label"].where(table["site"] == "site_a", "missing.nii.gz"))

    return write_edited_manifest(phantoms, tmp_path / "data.csv", replace_target_labels)


@pytest.fixture(scope="module")
def equipped_model(tmp_path_factory, phantoms, source_model):
    output = tmp_path_factory.mktemp("equipped") / "model"
    return clms_monai.equip(model=source_model, data=phantoms, output=output, steps=2, batch_size=2)


def load_scans(model, data, **options):
    router = SiteRouter(ModelFolder(model), torch.device("cpu"))
    cohort = Cohort(data=data, site="site_b")
    return MethodInputs(**options).load_inputs(clms_monai.AdaMI.requirements, router, cohort, TensorCache()).scans


def predict_probabilities(model, data, output, case_id):
    clms_monai.predict(model=model, data=data, site="site_b", output=output, probabilities=True, review=False)
    return nib.load(output / "probabilities" / f"{case_id}.nii.gz").get_fdata()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        *((name, {}, "as source_data") for name in ("adaptsegnet", "adasource", "cda", "icarl")),
        ("tta", {}, "clms equip"),
        ("tent", {"derive_tags": True}, "derive_tags is not supported"),
        ("fsm", {"source_data": "source.csv"}, "source_data is not supported"),
        ("adami", {"priors": "100,200"}, "one area for each class"),
        ("adami", {"priors": "-5"}, "priors: must be greater than 0"),
        ("tnet", {}, "Did you mean 'tent'"),
        ("json.JSONDecoder", {}, "not an importable subclass of clms_monai.Method"),
    ],
)
def test_missing_or_unsupported_input_is_rejected_before_any_output(tmp_path, adapt, method, options, message):
    with pytest.raises(InputError, match=message):
        adapt(method, **options)
    assert not list(tmp_path.iterdir())


def test_source_data_is_read_only_for_the_source_site_and_is_not_stored(adapt, missing_labels, source_model):
    files = read_file_contents(adapt("adaptsegnet", data=missing_labels, source_data=missing_labels))
    assert files.keys() - read_file_contents(source_model).keys() == {"models/site_1.pt"}
    assert len(files["models/model.pt"]) == len(files["models/site_1.pt"])


def test_priors_open_no_label(adapt, missing_labels):
    assert (
        read_model_record(adapt("adami", data=missing_labels, priors="900"))["sites"][-1]["settings"]["tags"] is False
    )


def test_derived_tags_require_labels(adapt, missing_labels):
    with pytest.raises(InputError, match="missing"):
        adapt("adaent", data=missing_labels, derive_tags=True)


@pytest.mark.parametrize(("slice_step", "tag_prefix"), [(1, ""), (-1, "Prostate: ")])
def test_manifest_tags_equal_derived_tags(tmp_path, phantoms, source_model, slice_step, tag_prefix):
    case = find_cases(phantoms, site="site_b")[0]
    for name, path in (("image.nii", case.images[0]), ("label.nii", case.label)):
        nib.save(nib.load(path).slicer[:, :, 2:].slicer[:, :, ::slice_step], tmp_path / name)
    first_index, *_, last_index = np.flatnonzero(nib.load(tmp_path / "label.nii").get_fdata().any((0, 1)))
    data = tmp_path / "data.csv"
    data.write_text(f"image,label,site,tags\nimage.nii,label.nii,site_b,{tag_prefix}{first_index} - {last_index}\n")
    (tagged_scan,) = load_scans(source_model, data)
    (derived_scan,) = load_scans(source_model, data, derive_tags=True)
    assert torch.equal(tagged_scan.tags, derived_scan.tags)
    assert not torch.equal(tagged_scan.tags, tagged_scan.tags.flip(0))
    assert tagged_scan.label is derived_scan.label is None


@pytest.mark.parametrize(
    ("tags", "message"), [("2-8", "from 0 to 7"), ("5-2", "from 0 to 7"), ("liver: 2", "prostate")]
)
def test_invalid_tags_are_rejected_with_the_case_id(tmp_path, phantoms, source_model, tags, message):
    data = write_edited_manifest(phantoms, tmp_path / "data.csv", lambda table: table.assign(tags=tags))
    with pytest.raises(InputError, match=f"phantom_b0.*{message}"):
        load_scans(source_model, data)


def test_source_area_is_in_square_millimetres(phantoms, source_model):
    areas = []
    for case in find_cases(phantoms, site="site_a", split="train"):
        label = nib.load(case.label)
        pixel_counts = label.get_fdata().sum((0, 1))
        areas.append(pixel_counts[pixel_counts > 0].mean() * np.prod(label.header.get_zooms()[:2]))
    assert read_model_record(source_model)["summary"]["areas"] == pytest.approx([np.mean(areas)], rel=0.02)


def test_atlas_of_too_few_patients_is_not_stored(equipped_model):
    assert not ModelFolder(equipped_model).load_auxiliary_module("parts").atlas.any()


def test_tta_parts_are_copied_to_adapted_models(tmp_path, adapt, equipped_model):
    equipped_copy = shutil.copytree(equipped_model, tmp_path / "equipped")
    adapted_model = adapt("adabn", model=equipped_copy)
    shutil.rmtree(equipped_copy)
    assert read_model_record(adapt("tta", model=adapted_model))["sites"][-1]["per_scan"]["_target_"] == "clms_monai.TTA"


def test_tta_changes_the_prediction(tmp_path, adapt, phantoms, equipped_model):
    scan_path = phantoms.parent / "images/phantom_b0.nii"
    probabilities = {}
    for lr in (0.0, 0.02):
        model = adapt("tta", model=equipped_model, output=tmp_path / f"model_{lr}", **{"methods#tta#lr": lr})
        probabilities[lr] = predict_probabilities(model, scan_path, tmp_path / f"masks_{lr}", "phantom_b0")
    assert np.abs(probabilities[0.02] - probabilities[0.0]).max() > 0.1


def test_tta_prediction_does_not_depend_on_other_scans(tmp_path, adapt, phantoms, equipped_model):
    model = adapt("tta", model=equipped_model, **{"methods#tta#lr": 0.02})
    case = find_cases(phantoms, site="site_b")[-1]
    expected = predict_probabilities(model, case.images[0], tmp_path / "single", case.id)
    np.testing.assert_array_equal(predict_probabilities(model, phantoms, tmp_path / "all", case.id), expected)


def test_custom_method_example_of_the_docs_runs(tmp_path, monkeypatch, adapt, source_model):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "methods.md").read_text(), re.DOTALL)
    assert len(example.splitlines()) < 30
    (tmp_path / "my_methods.py").write_text(example)
    monkeypatch.syspath_prepend(tmp_path)
    adapted_network = ModelFolder(adapt("my_methods.Confident")).network()
    assert not torch.equal(adapted_network.head.weight, ModelFolder(source_model).network().head.weight)


def test_numbered_auxiliary_files_are_the_channels_of_one_case(tmp_path):
    rng = np.random.default_rng(0)
    scan_directory = tmp_path / "scans"
    scan_directory.mkdir()
    affine = np.diag([1.0, 1.0, 3.0, 1.0])
    for name in ("a_0000", "a_0001"):
        nib.save(nib.Nifti1Image(rng.random((32, 32, 3), np.float32), affine), scan_directory / f"{name}.nii.gz")
    label = np.zeros((32, 32, 3), np.uint8)
    label[8:24, 8:24] = 1
    nib.save(nib.Nifti1Image(label, affine), tmp_path / "label.nii.gz")
    manifest = tmp_path / "data.csv"
    manifest.write_text("image,image_2,label\nscans/a_0000.nii.gz,scans/a_0001.nii.gz,label.nii.gz\n")
    model = clms_monai.train(data=manifest, output=tmp_path / "model", **TINY_MODEL_OPTIONS | {"steps": 1})
    router = SiteRouter(ModelFolder(model), torch.device("cpu"))

    inputs = MethodInputs(auxiliary=scan_directory).load_inputs(
        clms_monai.CLMSPlus.requirements, router, Cohort(data=manifest), TensorCache()
    )

    assert [(scan.case, len(scan.image)) for scan in inputs.auxiliary] == [("a", 2)]
