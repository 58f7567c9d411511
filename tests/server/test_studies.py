"""The studies and their corrections."""

import numpy as np
import pytest

from clms_monai import InputError, read_image
from clms_monai.server.studies import Studies
from tests.io import factories


def open_studies(directory):
    return Studies(directory, site=None, class_names=["organ"])


def test_cases_that_refer_to_outside_files_are_not_served(tmp_path, caplog):
    directory = tmp_path / "studies"
    factories.write_nifti_file(tmp_path / "outside.nii")
    factories.write_nifti_file(directory / "inside.nii")
    (directory / "a.nhdr").write_bytes(b"NRRD0004\rdatafile: ../outside.nii\r")
    (directory / "b.mhd").write_text("NDims = 3\nElementDataFile = ../outside.nii\n")
    factories.write_itk_file(directory / "c.mhd", factories.create_noise())
    (directory / "manifest.csv").write_text("image\ninside.nii\n../outside.nii\na.nhdr\nb.mhd\nc.mhd\n")
    assert list(open_studies(directory).cases) == ["inside", "c"]
    assert caplog.text.count("leads outside") == 3


def test_a_scan_that_becomes_a_link_to_an_outside_file_is_rejected(studies_directory, tmp_path):
    studies = open_studies(studies_directory)
    scan_path = studies_directory / "scan_0.nii.gz"
    scan_path.symlink_to(scan_path.rename(tmp_path / "outside.nii.gz"))
    with pytest.raises(InputError, match="leads outside"):
        studies.get_case("scan_0")


def test_an_upload_without_a_correction_is_not_a_study(studies_directory):
    factories.write_nifti_file(studies_directory / "clms.run" / "uploads" / "segmented.nii.gz")
    assert list(open_studies(studies_directory).cases) == ["scan_0", "scan_1"]


def test_a_correction_is_not_applied_to_a_replaced_scan(studies_directory, mask_path):
    studies = open_studies(studies_directory)
    studies.save_correction("scan_0", mask_path, ["organ"])
    factories.write_nifti_file(studies_directory / "scan_0.nii.gz", factories.create_noise(seed=5))
    with pytest.raises(InputError, match="was drawn on another scan"):
        studies.find_verified_correction("scan_0")


def test_a_correction_is_stored_with_the_class_values_of_the_model(studies_directory, mask_path):
    studies = Studies(studies_directory, site=None, class_names=["core", "enhancing"], class_values=[1, 4])
    studies.save_correction("scan_0", mask_path, ["enhancing"])
    assert np.array_equal(read_image(studies.find_correction("scan_0"))[0], 4 * factories.create_box_mask())
