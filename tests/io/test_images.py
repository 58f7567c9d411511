"""Reading scans and cases, whatever their format."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from clms_monai.errors import InputError
from clms_monai.io import Case, read_case, read_image
from tests.io.factories import (
    AXIS_ALIGNED_AFFINE,
    OBLIQUE_AFFINE,
    assert_same_in_world,
    create_box_mask,
    create_noise,
    reorient_array,
    write_itk_file,
    write_nifti_file,
)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "A.NII.GZ", "a.nrrd", "a.nhdr", "a.mha", "a.mhd", "é ü.nrrd"])
def test_oblique_scan_has_its_world_coordinates(tmp_path, name):
    write_scan = write_nifti_file if "nii" in name.lower() else write_itk_file
    image = read_image(write_scan(tmp_path / name, create_noise(), OBLIQUE_AFFINE))
    assert image.dtype == torch.float32
    assert image.meta["spacing_known"] is True
    assert "slice_axis" not in image.meta
    assert_same_in_world(image, create_noise(), OBLIQUE_AFFINE)


def test_singleton_fourth_axis_is_dropped(tmp_path):
    assert read_image(write_nifti_file(tmp_path / "a.nii", create_noise()[..., None])).shape == (1, 12, 10, 8)


@pytest.mark.parametrize(("write_scan", "name"), [(write_nifti_file, "a.nii"), (write_itk_file, "a.nrrd")])
def test_undeclared_fourth_axis_is_refused(tmp_path, write_scan, name):
    with pytest.raises(InputError, match="4D .12 x 10 x 8 x 2"):
        read_image(write_scan(tmp_path / name, create_noise((12, 10, 8, 2))))


@pytest.mark.parametrize(("write_scan", "name"), [(write_nifti_file, "a.nii"), (write_itk_file, "a.nrrd")])
def test_declared_fourth_axis_holds_channels(tmp_path, write_scan, name):
    array = create_noise((12, 10, 8, 2))
    case = Case("a", (write_scan(tmp_path / name, array),), extra={"channels": "2"})
    assert np.array_equal(read_case(case), np.moveaxis(array, 3, 0))


def test_sequences_are_aligned_and_stacked(tmp_path):
    array, affine = reorient_array(create_noise(seed=1), AXIS_ALIGNED_AFFINE, [[1, -1], [0, 1], [2, -1]])
    paths = (write_nifti_file(tmp_path / "t2.nii"), write_itk_file(tmp_path / "adc.nrrd", array, affine))
    assert np.array_equal(read_case(Case("a", paths)), [create_noise(), create_noise(seed=1)])


def test_sequence_on_another_grid_is_refused(tmp_path):
    paths = (write_nifti_file(tmp_path / "t2.nii"), write_nifti_file(tmp_path / "coarse.nii", create_noise((6, 5, 8))))
    with pytest.raises(InputError, match="coarse.nii: is not on the image's grid"):
        read_case(Case("a", paths))


def test_nan_is_refused_unless_a_value_is_given(tmp_path):
    array = create_noise().astype(np.float32)
    array[0, 0, :3] = np.nan
    path = write_nifti_file(tmp_path / "a.nii", array)
    with pytest.raises(InputError, match="3 voxels are NaN"):
        read_image(path)
    assert read_image(path, fill_nan=-5).min() == read_case(Case("a", (path,), extra={"fill_nan": "-5"})).min() == -5


def test_constant_scan_warns(tmp_path, caplog):
    assert read_image(write_nifti_file(tmp_path / "a.nii", create_box_mask() * 0 + 7)).isfinite().all()
    assert "constant" in caplog.text


@pytest.mark.slow
def test_reading_nifti_imports_no_other_decoder(tmp_path):
    """MONAI imports some decoders itself, so check this package's modules."""
    write_nifti_file(tmp_path / "a.nii")
    code = "import sys; from clms_monai.io import *; read_case(*find_cases(sys.argv[1])); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split()
    assert not {"highdicom", "clms_monai.io.formats.itk", "clms_monai.io.formats.dicom.files"} & set(loaded)
