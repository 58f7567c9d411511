"""NRRD and MetaImage header fields that ITK ignores."""

import os
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813

from clms_monai.errors import InputError
from clms_monai.io import read_image, read_label
from clms_monai.io.formats.itk import create_reader, write_itk_image
from tests.io.factories import create_box_mask, create_noise
from tests.io.label_factories import write_segments

DIRECTIONS = ("space dimension: 3", "space directions: (50,0,0) (0,50,0) (0,0,50)", "space origin: (100,0,0)")
MICRONS = (*DIRECTIONS, 'space units: "microns" "microns" "microns"')


def write_nrrd(path, *fields, encoding="raw"):
    lines = ["NRRD0005", "type: int16", "dimension: 3", "sizes: 12 10 8", "endian: little", f"encoding: {encoding}"]
    path.write_bytes("\n".join([*lines, *fields, "", ""]).encode() + create_noise().tobytes("F"))
    return path


def write_metaimage(path, *fields):
    lines = ["NDims = 3", "DimSize = 12 10 8", *fields, "ElementType = MET_SHORT", "ElementDataFile = LOCAL", ""]
    path.write_bytes("\n".join(lines).encode() + create_noise().tobytes("F"))
    return path


@pytest.mark.parametrize(("unit", "millimetres"), [("microns", 1e-3), ("µm", 1e-3), ("cm", 10), ("m", 1000), ("", 1)])
def test_space_units_scale_spacing_and_origin(tmp_path, unit, millimetres):
    image = read_image(write_nrrd(tmp_path / "a.nrrd", *DIRECTIONS, f'space units: "{unit}" "{unit}" "{unit}"'))
    assert np.allclose(image.pixdim, 50 * millimetres)
    assert image.affine[0, 3] == pytest.approx(-100 * millimetres)


def test_axis_units_scale_spacings(tmp_path):
    image = read_image(write_nrrd(tmp_path / "a.nrrd", "spacings: 2 3 4", 'units: "um" "mm" "cm"'))
    assert np.allclose(image.pixdim, (0.002, 3, 40))


def test_unknown_unit_is_named(tmp_path):
    with pytest.raises(InputError, match="unit 'Hz' is not supported"):
        read_image(write_nrrd(tmp_path / "a.nrrd", *DIRECTIONS, 'space units: "Hz" "Hz" "Hz"'))


def test_label_whose_units_itk_dropped_is_aligned(tmp_path):
    scan_path = write_nrrd(tmp_path / "a.nrrd", *MICRONS)
    sitk.WriteImage(sitk.ReadImage(scan_path) > 500, tmp_path / "label.nii")
    assert np.array_equal(read_label(tmp_path / "label.nii", like=read_image(scan_path))[0], create_noise() > 500)


@pytest.mark.parametrize("fields", [(), ("spacings: 2 3 nan",)])
def test_nrrd_without_spacing_has_unknown_spacing(tmp_path, fields):
    assert read_image(write_nrrd(tmp_path / "a.nrrd", *fields)).meta["spacing_known"] is False


def test_time_axis_is_refused(tmp_path):
    with pytest.raises(InputError, match="third axis is time"):
        read_image(write_nrrd(tmp_path / "a.nrrd", "kinds: domain domain time"))


def test_bzip2_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"compression \(bzip2\) is not supported"):
        read_image(write_nrrd(tmp_path / "a.nrrd", encoding="bzip2"))


def test_metaimage_without_spacing_has_unknown_spacing(tmp_path):
    assert read_image(write_metaimage(tmp_path / "a.mha")).meta["spacing_known"] is False


def test_metaimage_distance_units_scale_spacing(tmp_path):
    image = read_image(write_metaimage(tmp_path / "a.mha", "ElementSpacing = 2 3 4", "DistanceUnits = cm"))
    assert np.allclose(image.pixdim, (20, 30, 40))


def test_metaimage_intensity_function_is_applied(tmp_path):
    fields = ("ElementToIntensityFunctionSlope = 2", "ElementToIntensityFunctionOffset = -5")
    assert np.array_equal(read_image(write_metaimage(tmp_path / "a.mha", *fields))[0], create_noise() * 2 - 5)


def test_path_with_escaped_utf8_bytes_is_written_and_read(tmp_path):
    path = tmp_path / "Z\udcc3\udcbcrich.nrrd"  # `Zürich.nrrd`, as Python decodes it under an ASCII locale
    write_itk_image(path, sitk.GetImageFromArray(create_noise()))
    assert np.array_equal(sitk.GetArrayFromImage(create_reader(path).Execute()), create_noise())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not allow such a file name")
@pytest.mark.parametrize("read_file", [read_image, read_label])
def test_path_that_is_not_utf8_is_refused(tmp_path, read_file):
    with pytest.raises(InputError, match="the path is not UTF-8"):
        read_file(write_nrrd(tmp_path / "Z\udcfcrich.nrrd"))


@pytest.mark.slow
def test_non_ascii_path_is_read_under_an_ascii_locale(tmp_path):
    path = write_segments(tmp_path / "Zürich.seg.nrrd", create_box_mask(), {1: "gland"})
    program = "import sys; from clms_monai.io import read_label; print(int(read_label(sys.argv[1]).sum()))"
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert (
        int(subprocess.check_output([sys.executable, "-c", program, path], env=environment)) == create_box_mask().sum()
    )
