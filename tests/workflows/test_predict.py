"""`predict`, from a model directory and scans to masks and a review list."""

import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch

import clms_monai
from clms_monai import InputError, SegmentationModel
from clms_monai.cli import main
from tests.io.factories import write_dicom_series
from tests.tiny_models import read_file_contents, read_nifti_masks, write_edited_manifest

PATIENT_DIRECTORY = "Winterbottom_Jane_19500131"


@pytest.fixture
def scans(tmp_path, phantoms):
    (tmp_path / "scans").mkdir()
    for index in range(3):
        shutil.copy(phantoms.parent / "images" / f"phantom_a{index}.nii", tmp_path / "scans" / f"{index}.nii")
    return tmp_path / "scans"


@pytest.fixture
def predict(tmp_path, source_model, scans):
    def run_prediction(output_name="masks", **options):
        defaults = {"model": source_model, "data": scans, "output": tmp_path / output_name}
        return clms_monai.predict(**defaults | options)

    return run_prediction


@pytest.fixture
def model_copy(tmp_path, source_model):
    return shutil.copytree(source_model, tmp_path / "model")


@pytest.fixture
def edited_output(predict):
    output = predict()
    (output / "0.nii.gz").write_bytes(b"edited")
    return output


def test_damaged_scan_fails_only_its_own_case(tmp_path, predict, scans):
    scan_bytes = (scans / "1.nii").read_bytes()
    (scans / "1.nii").write_bytes(scan_bytes[:2000])
    with pytest.raises(InputError, match=r"(?s)1 of 3 cases failed.*1\.nii"):
        predict()
    assert sorted(read_nifti_masks(tmp_path / "masks")) == ["0.nii.gz", "2.nii.gz"]
    (scans / "1.nii").write_bytes(scan_bytes)
    assert len(read_nifti_masks(predict())) == 3


def test_disabling_review_omits_only_the_quality(predict):
    output = predict("without_review", review=False)
    assert read_nifti_masks(output) == read_nifti_masks(predict("with_review"))
    assert pd.read_csv(output / "review.csv")["quality"].isna().all()


def test_out_of_memory_error_names_the_scan_and_the_remedy(tmp_path, predict, monkeypatch):
    restore = SegmentationModel.restore

    def fail_on_third_case(self, scan, output, **options):
        if scan.case == "2":
            raise torch.cuda.OutOfMemoryError
        return restore(self, scan, output, **options)

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"2\.nii.*Lower batch_size"):
        patch.setattr(SegmentationModel, "restore", fail_on_third_case)
        predict()
    assert len(read_nifti_masks(tmp_path / "masks")) == 2
    assert len(read_nifti_masks(predict(batch_size=1))) == 3


def test_repeated_run_keeps_edited_masks(predict, edited_output):
    expected = read_file_contents(edited_output)
    assert read_file_contents(predict()) == expected


def test_output_of_another_model_is_not_overwritten(predict, edited_output, adapted_model):
    expected = read_file_contents(edited_output)
    with pytest.raises(InputError, match="another model"):
        predict(model=adapted_model)
    assert read_file_contents(edited_output) == expected


def test_mask_of_another_scan_is_not_overwritten(predict, edited_output, scans):
    expected = read_file_contents(edited_output)
    shutil.copy(scans / "1.nii", scans / "0.nii")
    with pytest.raises(InputError, match="another scan"):
        predict()
    assert read_file_contents(edited_output) == expected


def test_scans_are_not_overwritten_by_their_masks(predict, scans):
    expected = read_file_contents(scans)
    with pytest.raises(InputError, match="already holds"):
        predict(output=scans)
    assert read_file_contents(scans) == expected


def test_special_characters_in_ids_and_paths_are_not_interpreted(tmp_path, phantoms, predict):
    case_ids = ["../escape", "=1+1", "$x@y", "007"]
    data = write_edited_manifest(
        phantoms, tmp_path / "$@%.csv", lambda table: table[:4].assign(case=case_ids).drop(columns="site")
    )
    output = predict(data=str(data), site="$print(@model)", output=str(tmp_path / "@out"))
    entries = json.loads((output / "predictions.json").read_text())["cases"]
    assert sorted(entries) == sorted(case_ids)
    assert {output / entry["file"] for entry in entries.values()} == set(output.glob("*.nii.gz"))
    assert "'=1+1" in (output / "review.csv").read_text()


def test_review_list_ranks_a_noise_scan_first(predict, scans):
    noise = np.random.default_rng(0).random((48, 48, 8))
    nib.save(nib.Nifti1Image(noise, nib.load(scans / "0.nii").affine), scans / "noise.nii")
    review = pd.read_csv(predict() / "review.csv")
    assert review["case"][0] == "noise"
    assert review["quality"][1] > 0.6


def test_probabilities_agree_with_the_mask(predict, scans):
    output = predict(data=scans / "0.nii", probabilities=True)
    probabilities = nib.load(output / "probabilities/0.nii.gz").get_fdata()
    mask = nib.load(output / "0.nii.gz").get_fdata()
    assert probabilities[mask > 0].min() > 0.5
    assert len(np.unique(probabilities)) > 100


def test_truncated_weights_are_rejected(predict, model_copy):
    weights_path = model_copy / "models/model.pt"
    weights_path.write_bytes(weights_path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"model\.pt: the file is incomplete"):
        predict(model=model_copy)


def test_weights_with_pickled_objects_are_rejected(predict, model_copy):
    torch.save({"head.weight": print}, model_copy / "models/model.pt")
    with pytest.raises(InputError, match="more than weights"):
        predict(model=model_copy)


def test_newer_format_is_rejected(predict, model_copy):
    (model_copy / "configs/model.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        predict(model=model_copy)


def test_override_applies_to_the_stored_preprocessing(predict):
    assert read_nifti_masks(
        predict("changed", **{"preprocessing#transforms#3#mode": "percentile"})
    ) != read_nifti_masks(predict())


@pytest.mark.parametrize(
    "inferer",
    [
        {"_target_": "monai.inferers.SimpleInferer"},
        {"_target_": "monai.inferers.SlidingWindowInferer", "roi_size": [48, 48]},
        {"_target_": "monai.inferers.SliceInferer", "roi_size": [48, 48], "spatial_dim": 2},
    ],
    ids=lambda inferer: inferer["_target_"],
)
def test_stock_monai_inferer_gives_the_mask_of_the_default_inferer(predict, scans, inferer):
    expected = np.array(read_nifti_masks(predict("default", data=scans / "0.nii", **{"inferer#flips": []}))["0.nii.gz"])
    actual = np.array(read_nifti_masks(predict(data=scans / "0.nii", inferer=inferer))["0.nii.gz"])
    assert expected.sum() > 100
    # The default inferer computes in bfloat16 on hardware that has it.
    assert (actual != expected).sum() <= 0.02 * expected.sum()


@pytest.mark.parametrize("site", ["site_a", "site_b"])
def test_loaded_model_predicts_the_mask_of_the_command(tmp_path, phantoms, adapted_model, site):
    scan_path = phantoms.parent / "images" / f"phantom_{site[-1]}0.nii"
    arguments = [f"--model={adapted_model}", f"--data={scan_path}", f"--site={site}", f"--output={tmp_path}"]
    assert main(["predict", *arguments]) == 0
    (expected,) = read_nifti_masks(tmp_path).values()
    labels = clms_monai.load_model(adapted_model, site=site).predict(clms_monai.read_image(scan_path))
    assert labels.any()
    assert labels[0].tolist() == expected


def write_patient_data(directory, phantoms, layout):
    """Write a DICOM series in a directory named after its patient. Return the `data` option for `layout`."""
    scan = nib.load(phantoms.parent / "images/phantom_a0.nii")
    series_directory = write_dicom_series(directory / PATIENT_DIRECTORY, np.asarray(scan.dataobj), scan.affine)
    (directory.parent / "data.csv").write_text(f"image\n{series_directory}\n")
    return {"export": directory, "series": series_directory, "manifest": directory.parent / "data.csv"}[layout]


def assert_no_phi(text):
    for token in PATIENT_DIRECTORY.split("_"):
        assert token.casefold() not in text.casefold()


@pytest.fixture
def empty_phi_registry(monkeypatch):
    """Other tests register the same patient's paths, which would hide a path that this run does not register."""
    monkeypatch.setattr("clms_monai.redaction._phi_components", set())


@pytest.mark.parametrize("layout", ["export", "series", "manifest"])
def test_patient_name_reaches_no_output_or_log(tmp_path, phantoms, predict, caplog, empty_phi_registry, layout):
    caplog.set_level("DEBUG", "clms_monai")
    output = predict(data=write_patient_data(tmp_path / "pacs", phantoms, layout), probabilities=True)
    assert len(pd.read_csv(output / "review.csv")) == 1
    for name, content in read_file_contents(output).items():
        assert_no_phi(name)
        assert_no_phi("" if name.endswith(".gz") else content.decode(errors="replace"))
    assert_no_phi(caplog.text)


@pytest.mark.parametrize("layout", ["export", "series", "manifest"])
@pytest.mark.parametrize("failure", ["truncated slice", "out of memory"])
def test_patient_name_reaches_no_error(
    tmp_path, phantoms, predict, caplog, monkeypatch, empty_phi_registry, layout, failure
):
    def raise_memory_error(*arguments, **options):
        raise MemoryError

    caplog.set_level("DEBUG", "clms_monai")
    data = write_patient_data(tmp_path / "pacs", phantoms, layout)
    if failure == "out of memory":
        monkeypatch.setattr(SegmentationModel, "restore", raise_memory_error)
    else:
        slice_path = tmp_path / "pacs" / PATIENT_DIRECTORY / "IM3"
        slice_path.write_bytes(slice_path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"pacs/\*\*\*") as raised:
        predict(data=data)
    assert_no_phi(f"{raised.value} {caplog.text}")
