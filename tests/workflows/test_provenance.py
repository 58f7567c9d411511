"""Masks stay tied to their scans, and edits survive, across predict, evaluate and adapt."""

import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch

import clms_monai
from clms_monai import ModelFolder
from clms_monai.bundle.site_router import SiteRouter
from clms_monai.errors import InputError
from clms_monai.evaluation.predictions import open_predictions
from clms_monai.io import find_cases, read_case, write_mask
from clms_monai.workflows.cohort import Cohort
from clms_monai.workflows.corrections import apply_corrections
from tests.tiny_models import read_file_contents


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, phantoms, source_model):
    directory = tmp_path_factory.mktemp("provenance")
    for index, case_id in enumerate("abc"):
        shutil.copy(phantoms.parent / "images" / f"phantom_a{index}.nii", directory / f"{case_id}.nii")
    (directory / "data.csv").write_text("image,split,site\na.nii,train,x\nb.nii,train,y\nc.nii,test,x\n")
    data = directory / "data.csv"
    clms_monai.predict(model=source_model, data=data, split="train", output=directory / "masks", probabilities=True)
    return directory


@pytest.fixture
def data(tmp_path, template_directory, source_model):
    directory = shutil.copytree(template_directory, tmp_path / "copy")
    (directory / "model").symlink_to(source_model)
    return directory / "data.csv"


@pytest.fixture
def mask_directory(data):
    return data.parent / "masks"


@pytest.fixture(params=["with hashes", "without hashes"])
def any_record(request, mask_directory):
    if request.param == "without hashes":
        remove_hashes(mask_directory)


def remove_hashes(mask_directory):
    """Make the record what release 0.3.0 wrote."""
    path = mask_directory / "predictions.json"
    record = json.loads(path.read_bytes())
    for entry in record["cases"].values():
        del entry["mask_hash"], entry["probabilities_hash"]
    path.write_text(json.dumps(record))


def edit_mask(path, edit):
    image = nib.load(path)
    nib.save(nib.Nifti1Image(edit(np.asarray(image.dataobj)), image.affine), path)


def toggle_voxel(path, flat_index):
    def toggle(mask):
        mask[np.unravel_index(flat_index, mask.shape)] ^= 1
        return mask

    edit_mask(path, toggle)


def write_correction(data, case_id, mask_format="nifti"):
    case = next(case for case in find_cases(data) if case.id == case_id)
    image = read_case(case)
    mask = np.zeros(image.shape[1:], np.uint8)
    mask[:3, :3, :3] = 1
    options = {"folder": data.parent / "masks", "classes": ["prostate"], "format": mask_format}
    return write_mask(mask, like=image, case=case, **options)


def open_masks(data):
    return open_predictions([data.parent / "masks"], None, find_cases(data, split="train"))[0].masks


def find_corrections(data, site=None, model=None):
    cohort = Cohort(data=data, site=site)
    router = SiteRouter(ModelFolder(model or data.parent / "model"), torch.device("cpu"))
    cases = apply_corrections(data.parent / "masks", cohort, cohort.adaptation_cases, router)
    return {case.id: case.label.name for case in cases if case.label}


def replace_scan(data):
    shutil.copy(data.parent / "c.nii", data.parent / "a.nii")


@pytest.mark.parametrize("command", ["predict", "adapt", "evaluate"])
def test_output_in_another_model_directory_is_rejected(tmp_path, data, mask_directory, source_model, command):
    other_model = shutil.copytree(source_model, tmp_path / "other")
    inputs = {"predictions": mask_directory} if command == "evaluate" else {"model": source_model}
    with pytest.raises(InputError, match="in the model directory"):
        getattr(clms_monai, command)(data=data, output=other_model / "output", **inputs)
    assert read_file_contents(other_model) == read_file_contents(source_model)


def test_foreign_report_in_the_run_directory_is_not_overwritten(tmp_path, data, source_model):
    (tmp_path / "adapted.run").mkdir()
    (tmp_path / "adapted.run" / "report.html").write_text("user")
    with pytest.raises(InputError, match=r"report\.html: was not written by this command"):
        clms_monai.adapt(model=source_model, data=data, output=tmp_path / "adapted")


def test_review_column_survives_prediction_of_another_case(data, mask_directory, source_model, any_record):
    path = mask_directory / "review.csv"
    pd.read_csv(path).sort_values("case").assign(note=["good", "redo"]).to_csv(path, index=False)
    clms_monai.predict(model=source_model, data=data, output=mask_directory)
    notes = pd.read_csv(path, keep_default_na=False).set_index("case")["note"]
    assert notes.to_dict() == {"a": "good", "b": "redo", "c": ""}


@pytest.mark.parametrize(
    ("mask_format", "name"), [("nifti", "a.nii.gz"), ("nrrd", "a.seg.nrrd"), ("nrrd", "a.nii.gz.seg.nrrd")]
)
def test_only_the_edited_file_is_scored_and_used(data, mask_directory, any_record, caplog, mask_format, name):
    caplog.set_level("INFO", "clms_monai")
    write_correction(data, "a", mask_format).rename(mask_directory / name)
    assert open_masks(data) == {"a": mask_directory / name, "b": mask_directory / "b.nii.gz"}
    assert find_corrections(data) == {"a": name}
    assert f"Using 1 corrections: {name}." in caplog.messages


def test_two_edited_files_of_one_case_are_rejected(data):
    write_correction(data, "a", "nifti")
    write_correction(data, "a", "nrrd")
    with pytest.raises(InputError, match=r"a\.nii\.gz, a\.seg\.nrrd"):
        find_corrections(data)


def test_unmodified_predictions_are_not_corrections(data, any_record):
    with pytest.raises(InputError, match="2 masks are unmodified predictions"):
        find_corrections(data)


def test_predictions_without_their_record_are_not_corrections(data, mask_directory, caplog):
    caplog.set_level("INFO", "clms_monai")
    write_correction(data, "a")
    (mask_directory / "predictions.json").unlink()
    assert find_corrections(data) == {"a": "a.nii.gz"}
    assert "1 masks are unmodified predictions, and are not used as labels: b." in caplog.messages


def test_prediction_of_a_test_case_without_its_record_is_not_rejected(data, mask_directory, source_model):
    clms_monai.predict(model=source_model, data=data, output=mask_directory)
    write_correction(data, "a")
    (mask_directory / "predictions.json").unlink()
    assert find_corrections(data) == {"a": "a.nii.gz"}


def test_prediction_that_was_saved_again_is_not_a_correction(data, mask_directory):
    nib.save(nib.load(mask_directory / "a.nii.gz"), mask_directory / "a.nii")
    with pytest.raises(InputError, match="2 masks are unmodified predictions"):
        find_corrections(data)


def test_edit_that_keeps_the_voxel_count_is_a_correction(data, mask_directory, any_record):
    edit_mask(mask_directory / "a.nii.gz", lambda mask: np.roll(mask, 1, axis=0))
    assert find_corrections(data) == {"a": "a.nii.gz"}


@pytest.mark.parametrize(("select_voxel", "expected_ids"), [(np.argmin, {"b"}), (np.argmax, {"a", "b"})])
def test_only_an_ambiguous_voxel_may_differ_from_the_prediction(data, mask_directory, select_voxel, expected_ids):
    write_correction(data, "b")
    probabilities = nib.load(mask_directory / "probabilities/a.nii.gz").get_fdata()
    toggle_voxel(mask_directory / "a.nii.gz", select_voxel(np.abs(probabilities - 0.5)))
    assert find_corrections(data).keys() == expected_ids


def test_unverified_mask_that_the_model_does_not_predict_is_a_logged_correction(data, mask_directory, tmp_path, caplog):
    caplog.set_level("INFO", "clms_monai")
    other_model = shutil.copytree(data.parent / "model", tmp_path / "other")
    weights = torch.load(other_model / "models/model.pt")
    torch.save({**weights, "head.bias": weights["head.bias"] - 1000}, other_model / "models/model.pt")
    remove_hashes(mask_directory)
    assert find_corrections(data, model=other_model).keys() == {"a", "b"}
    assert "Using 2 corrections: a.nii.gz, b.nii.gz." in caplog.messages


def test_reviewed_predictions_are_labels(tmp_path, data, mask_directory, source_model):
    (mask_directory / "predictions.json").unlink()
    options = {"steps": 1, "batch_size": 2, "report": False, "adaptation#corrections_are_reviewed": True}
    model = clms_monai.adapt(
        model=source_model, data=data, corrections=mask_directory, output=tmp_path / "a", **options
    )
    assert ModelFolder(model).sites[-1]["settings"]["labelled_cases"] == 2


def test_evaluation_logs_masks_without_a_content_hash(data, mask_directory, caplog):
    caplog.set_level("INFO", "clms_monai")
    remove_hashes(mask_directory)
    open_masks(data)
    assert "2 masks have no recorded content hash" in caplog.text


def test_correction_is_still_used_after_probabilities_are_remade(data, mask_directory, source_model):
    write_correction(data, "a")
    shutil.rmtree(mask_directory / "probabilities")
    clms_monai.predict(model=source_model, data=data, output=mask_directory, probabilities=True)
    assert find_corrections(data) == {"a": "a.nii.gz"}


def test_correction_of_a_test_case_is_rejected_with_its_split(data):
    write_correction(data, "c")
    with pytest.raises(InputError, match=r"c \(split test\)"):
        find_corrections(data)


def test_correction_that_matches_no_case_is_rejected(data, mask_directory):
    shutil.copy(write_correction(data, "a"), mask_directory / "b_corrected.nii.gz")
    with pytest.raises(InputError, match=r"match no case .*b_corrected\.nii\.gz"):
        find_corrections(data)


def test_corrections_of_other_sites_are_left_out(data):
    write_correction(data, "a")
    write_correction(data, "b")
    assert find_corrections(data, site="x") == {"a": "a.nii.gz"}


@pytest.mark.parametrize("read_masks", [open_masks, find_corrections])
def test_mask_of_a_replaced_scan_is_rejected(data, any_record, read_masks):
    write_correction(data, "a")
    replace_scan(data)
    with pytest.raises(InputError, match="masks of a were predicted from another scan"):
        read_masks(data)


def test_probabilities_are_remade_with_their_mask(data, mask_directory, source_model):
    replace_scan(data)
    (mask_directory / "a.nii.gz").unlink()
    clms_monai.predict(model=source_model, data=data, output=mask_directory, probabilities=False)
    path = mask_directory / "probabilities" / "a.nii.gz"
    actual = nib.load(path).get_fdata()
    output = clms_monai.predict(model=source_model, data=data, output=data.parent / "new", probabilities=True)
    assert np.array_equal(actual, nib.load(output / "probabilities" / "a.nii.gz").get_fdata())


def test_probabilities_of_another_run_are_rejected(data, mask_directory):
    shutil.copy(mask_directory / "probabilities" / "b.nii.gz", mask_directory / "probabilities" / "a.nii.gz")
    with pytest.raises(InputError, match="probabilities of a were not predicted together"):
        open_masks(data)
