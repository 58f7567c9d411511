"""Truncated, corrupted and oversized files."""

import gzip
import re
import struct
import subprocess
import sys
import zlib

import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom import uid

from clms_monai.errors import InputError
from clms_monai.io import find_cases, read_case, read_image, read_label
from tests.io import factories
from tests.io.factories import create_noise, write_dicom_series, write_image_2d, write_itk_file, write_nifti_file

ARRAY = create_noise((40, 36, 4))
GREY = ARRAY[..., 0].astype(np.uint8)


def write_slice(path, **options):
    return (write_dicom_series(path.parent, ARRAY[..., :1], **options) / "IM0").rename(path)


WRITERS = {
    "a.nii": lambda path: write_nifti_file(path, ARRAY),
    "a.nii.gz": lambda path: write_nifti_file(path, ARRAY),
    "a.nrrd": lambda path: write_itk_file(path, ARRAY),
    "compressed.nrrd": lambda path: write_itk_file(path, ARRAY, compress=True),
    "a.mha": lambda path: write_itk_file(path, ARRAY),
    "compressed.mha": lambda path: write_itk_file(path, ARRAY, compress=True),
    "a.png": lambda path: write_image_2d(path, GREY),
    "a.jpg": lambda path: write_image_2d(path, GREY),
    "a.tif": lambda path: write_image_2d(path, GREY),
    "a.dcm": write_slice,
    "rle.dcm": lambda path: write_slice(path, compress=uid.RLELossless),
    "ls.dcm": lambda path: write_slice(path, compress=uid.JPEGLSLossless),
    "2000.dcm": lambda path: write_slice(path, compress=uid.JPEG2000Lossless),
    "lossless.dcm": lambda path: factories.convert_to_lossless_jpeg(write_slice(path)),
    "enhanced.dcm": lambda path: factories.write_enhanced_dicom(path, ARRAY, (0, 3, 6, 9)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_truncated_or_unrelated_content_is_refused(tmp_path, name):
    path = WRITERS[name](tmp_path / name)
    original = path.read_bytes()
    truncations = [original[: int(len(original) * fraction)] for fraction in (0, 0.01, 0.05, 0.1, 0.5, 0.95)]
    for content in [*truncations, b"<html>" * 99]:
        path.write_bytes(content)
        for read in (read_image, read_label):
            with pytest.raises(InputError, match=f"{name}: .*(damaged or incomplete|empty)"):
                read(path)


@pytest.mark.parametrize("name", ["a.nii.gz", "compressed.nrrd", "compressed.mha", "a.png"])
def test_checksum_detects_a_changed_byte(tmp_path, name):
    path = WRITERS[name](tmp_path / name)
    original = path.read_bytes()
    for offset in range(len(original) // 2, len(original) - 20, len(original) // 20):
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
        with pytest.raises(InputError, match="damaged"):
            read_image(path)


@pytest.mark.parametrize("name", ["a.mhd", "a.nhdr"])
def test_detached_header_without_data_file_is_refused(tmp_path, name):
    write_itk_file(tmp_path / name, ARRAY)
    (tmp_path / "a.raw").unlink()
    with pytest.raises(InputError, match=name):
        read_image(tmp_path / name)


def test_a_damaged_end_slice_fails_its_case_and_no_other(tmp_path):
    write_dicom_series(tmp_path / "intact", PatientID="2")
    files = write_dicom_series(tmp_path / "damaged").iterdir()
    last_slice = max(files, key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])
    original = last_slice.read_bytes()
    for length in range(0, len(original), 37):
        last_slice.write_bytes(original[:length])
        damaged, intact = find_cases(tmp_path)
        with pytest.raises(InputError, match=last_slice.name):
            read_case(damaged)
    assert read_case(intact).shape[-1] == 4


def test_unknown_format_is_named(tmp_path):
    (tmp_path / "a.zip").write_bytes(b"PK")
    with pytest.raises(InputError, match="Unpack it first"):
        read_image(tmp_path / "a.zip")


def write_oversized_files(directory):
    """Write small files whose headers declare about 100 GB."""
    header = nib.Nifti1Header()
    header.set_data_shape((3000, 3000, 3000))
    (directory / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    for name in ("a.nrrd", "a.mha"):
        path = write_itk_file(directory / name, ARRAY)
        path.write_bytes(path.read_bytes().replace(b"40 36 4", b"4000 4000 4000"))
    png = write_image_2d(directory / "a.png", GREY).read_bytes()
    chunk = b"IHDR" + struct.pack(">II", 320_000, 320_000) + png[24:29]
    (directory / "a.png").write_bytes(png[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:])
    write_slice(directory / "frames.dcm", NumberOfFrames=40_000_000)
    write_dicom_series(directory / "series", create_noise((2, 2, 60)), Rows=30_000, Columns=30_000)
    return sorted(directory.iterdir())


def test_oversized_files_are_refused(tmp_path):
    for path in write_oversized_files(tmp_path):
        with pytest.raises(InputError, match=f"{re.escape(path.name)}: too large"):
            read_image(path)


MEMORY_LIMIT_SCRIPT = """
import resource, sys
import clms_monai.io.formats.dicom.scan, clms_monai.io.formats.itk
from clms_monai.io import read_image
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, used + 2**28))
for path in sys.argv[1:]:
    try:
        read_image(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_oversized_files_are_refused_under_a_memory_limit(tmp_path):
    paths = write_oversized_files(tmp_path)
    stdout = subprocess.check_output([sys.executable, "-c", MEMORY_LIMIT_SCRIPT, *paths], text=True)
    assert stdout.count("too large") == len(paths)


@pytest.mark.parametrize("offset", [6, 15, 16])
def test_malformed_jpeg_header_is_refused_before_decoding(tmp_path, offset):
    path = WRITERS["lossless.dcm"](tmp_path / "a.dcm")
    content = bytearray(path.read_bytes())
    content[content.index(b"\xff\xd8\xff") + offset] = 0x55
    path.write_bytes(content)
    with pytest.raises(InputError, match="JPEG header is malformed"):
        read_image(path)
