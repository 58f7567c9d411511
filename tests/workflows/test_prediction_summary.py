"""`measurements.csv` and `report.html`, from generated masks and through `predict`."""

import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk  # noqa: N813
import torch
from PIL import Image

import clms_monai
from clms_monai.errors import InputError
from clms_monai.evaluation.mask_directory import RECORD_FILE_NAME, MaskDirectory, compute_scan_fingerprint
from clms_monai.io import Case, find_cases, read_case, write_json, write_mask
from clms_monai.io.writing import hash_file
from clms_monai.workflows.measurement_table import RECORD_DIRECTORY_NAME, get_manifest_cells
from clms_monai.workflows.prediction_summary import PredictionSummary

HEADER = {"classes": ["gland", "=lesion"], "class_values": [7, 3], "sites": ["source"]}
SHAPE = (10, 10, 4)  # with voxels of 0.01 ml


def create_mask(shape=SHAPE, gland_rows=2):
    mask = torch.zeros(shape, dtype=torch.uint8)
    mask[:gland_rows] = 7
    mask[9] = 3
    return mask


def save_mask(directory, case, mask, format=None):
    options = {"classes": HEADER["classes"], "class_values": HEADER["class_values"], "format": format}
    return write_mask(mask, like=read_case(case), folder=directory, case=case, **options)


def run_summary(directory, cases, report=True):
    """Do what `predict` does, with `create_mask` as the model."""
    existing = MaskDirectory(directory)
    summary = PredictionSummary(existing, HEADER, cases, report=report)
    entries = dict(existing.entries)
    for case in cases:
        image = read_case(case)
        mask = None
        if not existing.find_files(case.id):
            mask = create_mask(image.shape[1:])
            path = save_mask(directory, case, mask)
            scan = compute_scan_fingerprint(image)
            entries[case.id] = {"quality": 0.5, "scan": scan, "file": path.name, "mask_hash": hash_file(path)}
            write_json(directory / RECORD_FILE_NAME, HEADER | {"cases": entries})
        summary.add_case(case, image, entries[case.id], mask)
    summary.write(entries, [])
    return pd.read_csv(directory / "measurements.csv", dtype=str, keep_default_na=False)


def read_report(directory):
    return (directory / "report.html").read_text(encoding="utf-8")


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def case(tmp_path):
    voxels = np.broadcast_to(np.arange(10, dtype=np.float32)[:, None, None], SHAPE)
    nib.save(nib.Nifti1Image(voxels, np.diag([1, 2, 5, 1])), tmp_path / "scan.nii")
    return Case("007", (tmp_path / "scan.nii",))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "masks"


def test_table_of_a_volume_with_class_values(output, case):
    run_summary(output, [case])
    assert (output / "measurements.csv").read_text().splitlines() == [
        "case,class,volume_ml,extent_lr_mm,extent_ap_mm,extent_si_mm,voxel_count,component_count,mean_intensity,mask",
        "007,gland,0.8,2.0,20.0,20.0,80,1,0.5,predicted",
        "007,'=lesion,0.4,1.0,20.0,20.0,40,1,9.0,predicted",
    ]


def test_table_of_a_colour_image_has_counts_and_no_physical_size(tmp_path, output):
    pixels = np.full((4, 10, 3), (10, 20, 30), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    run_summary(output, [Case("a", (tmp_path / "image.png",))])
    assert (output / "measurements.csv").read_text().splitlines()[:2] == [
        "case,class,volume_ml,area_mm2,width_mm,height_mm,voxel_count,component_count,"
        "mean_intensity,mean_intensity_2,mean_intensity_3,mask",
        "a,gland,,,,,8,1,10.0,20.0,30.0,predicted",
    ]
    assert "gland 8 pixels" in read_report(output)


def test_manifest_columns_carry_through_as_text(tmp_path, output, case):
    (tmp_path / "cases.csv").write_text(
        "case,image,patient,site,series_2,PSA,class,note\na,scan.nii,0012,north,1.2.3,4.10,high,=1+1\n"
    )
    row = run_summary(output, find_cases(tmp_path / "cases.csv")).iloc[0]
    expected = {"site": "north", "patient": "0012", "psa": "4.10", "manifest_class": "high", "note": "'=1+1"}
    assert row["mask":][1:].to_dict() == expected


def test_pacs_case_has_no_identifier_or_path(case):
    pacs_case = replace(case, patient="patient-0123abcd", series="1.2.840.1", dicom_files=case.images)
    assert get_manifest_cells(pacs_case) == {}


def test_changed_manifest_cell_is_updated(output, case):
    run_summary(output, [replace(case, extra={"age": "61"})])
    assert run_summary(output, [replace(case, extra={"age": "62"})])["age"].tolist() == ["62", "62"]


def test_repeat_writes_no_file(output, case):
    run_summary(output, [case])
    expected = get_modification_times(output)
    run_summary(output, [case])
    assert get_modification_times(output) == expected


def test_further_case_keeps_the_users_column_and_the_earlier_viewer(output, case):
    table = run_summary(output, [case])
    table.assign(case="7", checked=["yes", "no"])[::-1].to_csv(output / "measurements.csv", index=False)
    table = run_summary(output, [replace(case, id="008")])
    assert table[["case", "checked"]].values.tolist() == [["007", "yes"], ["007", "no"], ["008", ""], ["008", ""]]
    assert read_report(output).count('class="viewer"') == 2


@pytest.mark.parametrize("format", ["nifti", "nrrd"])
def test_corrected_mask_replaces_the_measurements_and_the_viewer(output, case, format):
    run_summary(output, [case])
    predicted_viewer = read_report(output).partition("<!-- viewer")[2].partition("-->")[2]
    save_mask(output, case, create_mask(gland_rows=5), format)
    table = run_summary(output, [case])
    assert table[["volume_ml", "mask"]].values.tolist() == [["2.0", "corrected"], ["0.4", "corrected"]]
    assert "gland 2.0 ml" in read_report(output)
    assert predicted_viewer not in read_report(output)


def test_deleted_correction_restores_the_measurements(output, case):
    expected = run_summary(output, [case])
    path = save_mask(output, case, create_mask(gland_rows=5), "nrrd")
    run_summary(output, [case])
    path.unlink()
    assert run_summary(output, [case]).equals(expected)


def test_unreadable_edit_keeps_the_rows_of_the_prediction(output, case):
    expected = run_summary(output, [case])
    (output / "007.nii.gz").write_bytes(b"damaged")
    assert run_summary(output, [case]).equals(expected)


def test_unreadable_edit_clears_the_rows_of_an_earlier_correction(output, case):
    run_summary(output, [case])
    path = save_mask(output, case, create_mask(gland_rows=5))
    run_summary(output, [case])
    path.write_bytes(b"damaged")
    table = run_summary(output, [case])
    assert table[["volume_ml", "voxel_count", "mask"]].values.tolist() == [["", "", "unreadable"]] * 2
    assert "There are no measurements of 1 case: 007." in read_report(output)


def test_directory_without_measurements_is_measured_from_its_masks(output, case):
    expected_table = run_summary(output, [case])
    expected_report = read_report(output)
    shutil.rmtree(output / RECORD_DIRECTORY_NAME)
    (output / "measurements.csv").unlink()
    (output / "report.html").unlink()
    assert run_summary(output, [case]).equals(expected_table)
    assert read_report(output) == expected_report


@pytest.mark.parametrize("name", ["measurements.csv", "report.html"])
def test_foreign_file_is_rejected_before_any_prediction(output, case, name):
    output.mkdir()
    (output / name).write_text("case,class\n")
    with pytest.raises(InputError, match=f"{name}: was not written by this command"):
        run_summary(output, [case])
    assert [path.name for path in output.iterdir()] == [name]


def test_without_a_report_a_foreign_page_is_left_alone(output, case):
    output.mkdir()
    (output / "report.html").write_text("notes")
    run_summary(output, [case], report=False)
    assert read_report(output) == "notes"


def test_predict_writes_volumes_that_equal_simpleitk(tmp_path, source_model, phantoms):
    output = clms_monai.predict(model=source_model, data=phantoms, site="site_a", output=tmp_path / "masks")
    table = pd.read_csv(output / "measurements.csv")
    assert len(table) == read_report(output).count('class="viewer"') == 4
    for row in table.itertuples():
        statistics = sitk.LabelShapeStatisticsImageFilter()
        statistics.Execute(sitk.ReadImage(output / f"{row.case}.nii.gz"))
        assert row.volume_ml == pytest.approx(statistics.GetPhysicalSize(1) / 1000, rel=1e-6)


def test_predict_adds_the_report_to_a_run_that_had_none(tmp_path, source_model, phantoms):
    options = {"model": source_model, "data": phantoms, "site": "site_a", "output": tmp_path / "masks"}
    output = clms_monai.predict(**options, report=False)
    assert not (output / "report.html").exists()
    expected = get_modification_times(output)
    clms_monai.predict(**options)
    actual = get_modification_times(output)
    del actual[output / "report.html"]
    assert actual == expected
