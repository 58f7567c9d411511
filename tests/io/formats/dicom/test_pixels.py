"""DICOM transfer syntaxes and pixel padding."""

import struct
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from clms_monai.errors import InputError
from clms_monai.io import read_image, read_label
from clms_monai.io.formats.dicom.files import read_pixels
from clms_monai.io.formats.dicom.series import index_directory
from tests.io import factories
from tests.io.factories import create_dicom_dataset, create_noise, write_dicom_file, write_dicom_series


def read_row(directory, values, padding, dtype=np.int16, **attributes):
    """Return `values` as read from a one-row image. `padding` is (VR, value) or (VR, value, range limit)."""
    dataset = create_dicom_dataset(np.array([values], dtype), **attributes)
    value_representation, *limits = padding
    for keyword, limit in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), limits, strict=False):
        dataset.add_new(keyword, value_representation, limit)
    return read_image(write_dicom_file(dataset, directory / "a.dcm")).ravel().tolist()


@pytest.mark.parametrize("padding", [0, -2000, -32768, 32767])
def test_padding_of_a_magnitude_image_becomes_zero(tmp_path, padding):
    assert read_row(tmp_path, [padding, 3, 900], ("SS", padding)) == [0, 3, 900]


def test_padding_of_a_ct_becomes_its_minimum_after_rescaling(tmp_path):
    values = read_row(tmp_path, [-2000, 24, 1024], ("SS", -2000), RescaleSlope=1, RescaleIntercept=-1024)
    assert values == [-1000, -1000, 0]


def test_padding_range_is_inclusive(tmp_path):
    assert read_row(tmp_path, [-3000, -2500, -2000, -1000, 50], ("SS", -2000, -3000)) == [-1000] * 4 + [50]


def test_unsigned_padding_value_applies_to_signed_pixels(tmp_path):
    assert read_row(tmp_path, [-2000, -1000, 50], ("US", 63536)) == [-1000, -1000, 50]


def test_padding_value_within_the_tissue_range_is_ignored(tmp_path):
    assert read_row(tmp_path, [-1000, 0, 50], ("SS", 0)) == [-1000, 0, 50]


def test_padding_does_not_affect_the_monochrome1_inversion(tmp_path):
    values = read_row(tmp_path, [4095, 100, 120, 200], ("US", 4095), np.uint16, PhotometricInterpretation="MONOCHROME1")
    assert values == [100, 200, 180, 100]


def test_padding_value_does_not_apply_to_a_label(tmp_path):
    dataset = create_dicom_dataset(np.array([[0, 1, 2]], np.uint16))
    dataset.add_new("PixelPaddingValue", "US", 0)
    assert read_label(write_dicom_file(dataset, tmp_path / "a.dcm")).ravel().tolist() == [0, 1, 2]


def test_padded_series_equals_the_unpadded_series(tmp_path):
    unpadded = create_noise()
    unpadded[:3, :3] = 0
    padded = unpadded.copy()
    padded[:3, :3] = -2000
    for path in list(write_dicom_series(tmp_path, padded).iterdir()):
        dataset = pydicom.dcmread(path)
        dataset.add_new("PixelPaddingValue", "SS", -2000)
        write_dicom_file(dataset, path)
    assert np.array_equal(read_image(tmp_path)[0], unpadded)


def write_encapsulated(path, dataset, syntax, frame):
    dataset.PixelData = pydicom.encaps.encapsulate([frame])
    dataset["PixelData"].VR = "OB"
    dataset["PixelData"].is_undefined_length = True
    dataset.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(path, dataset, implicit_vr=False, little_endian=True, force_encoding=True)
    return path


def create_dataset_with_preamble(pixels):
    dataset = create_dicom_dataset(pixels)
    dataset.preamble = bytes(128)
    return dataset


def test_deflated_frames_are_exact(tmp_path):
    pixels = create_noise((10, 12)) - 500
    frame = zlib.compress(pixels.tobytes(), wbits=-15)
    path = write_encapsulated(tmp_path / "a.dcm", create_dataset_with_preamble(pixels), "1.2.840.10008.1.2.8.1", frame)
    assert np.array_equal(read_image(path)[0], pixels.T)


@pytest.mark.parametrize("is_bit_packed", [True, False])
def test_one_bit_rle_is_exact(tmp_path, is_bit_packed):
    pixels = (create_noise((10, 13)) % 2).astype(np.uint8)
    dataset = create_dataset_with_preamble(pixels)
    dataset.update({"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0})
    content = np.packbits(pixels, bitorder="little") if is_bit_packed else pixels
    frame = struct.pack("<16I", 1, 64, *[0] * 14) + imagecodecs.packbits_encode(content.tobytes())
    path = write_encapsulated(tmp_path / "a.dcm", dataset, uid.RLELossless, frame)
    assert np.array_equal(read_image(path)[0], pixels.T)


@pytest.mark.parametrize("syntax", [uid.MPEG2MPML, "1.2.840.10008.1.2.4.110", "1.2.3.4"])
def test_unsupported_compression_is_not_reported_as_damage(tmp_path, syntax):
    path = write_encapsulated(tmp_path / "a.dcm", create_dataset_with_preamble(create_noise((4, 4))), syntax, bytes(32))
    with pytest.raises(InputError, match="its compression .* is not supported"):
        read_image(path)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_compressions_are_exact(tmp_path, syntax):
    array = create_noise((40, 36, 2))
    assert np.array_equal(read_image(write_dicom_series(tmp_path, array, compress=syntax))[0], array)


def test_deflated_files_are_exact_and_are_not_cached_in_the_index(tmp_path):
    array = create_noise((64, 64, 2))
    for path in list(write_dicom_series(tmp_path, array).iterdir()):
        dataset = pydicom.dcmread(path)
        dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
        write_dicom_file(dataset, path)
    assert not index_directory(tmp_path).headers
    assert np.array_equal(read_image(tmp_path)[0], array)


def test_lossless_jpeg_is_exact(tmp_path):
    for path in list(write_dicom_series(tmp_path, create_noise()).iterdir()):
        factories.convert_to_lossless_jpeg(path)
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1
    assert np.array_equal(read_image(tmp_path)[0], create_noise())


@pytest.mark.parametrize("syntax", [None, uid.RLELossless])
def test_an_index_keeps_the_headers_of_one_volume_and_no_pixels(tmp_path, syntax):
    for name in "ab":
        write_dicom_series(tmp_path / name, create_noise((64, 64, 2)), compress=syntax)
    headers = index_directory(tmp_path).headers
    assert set(headers) == set((tmp_path / "a").iterdir())
    for path, header in headers.items():
        assert np.array_equal(read_pixels(path, header), read_pixels(path, header))
        assert header.get_item("PixelData", keep_deferred=True).value is None
