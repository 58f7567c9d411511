import struct
import zlib

import numpy as np
import pydicom
import pytest
from pydicom.encaps import encapsulate

from clms_monai.io import Case, read_label
from clms_monai.io.formats.dicom.seg_writer import write_seg
from tests.io.factories import write_dicom_series

MASK = np.random.default_rng(0).integers(0, 3, (12, 10, 4), np.uint8)
DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"


@pytest.fixture
def seg_path(tmp_path):
    write_seg(tmp_path / "a.dcm", MASK, Case("a", (write_dicom_series(tmp_path / "scan"),)), {1: "lesion", 2: "gland"})
    return tmp_path / "a.dcm"


def pack_bits(frame):
    return np.packbits(frame.ravel(), bitorder="little").tobytes()


def encode_rle(data):
    return struct.pack("<16I", 1, 64, *[0] * 14) + b"".join(bytes([0, value]) for value in data)


@pytest.mark.parametrize(
    ("syntax", "encode_frame"),
    [
        (DEFLATED_FRAMES, lambda frame: zlib.compress(pack_bits(frame), wbits=-15)),
        (pydicom.uid.RLELossless, lambda frame: encode_rle(frame.tobytes())),
        (pydicom.uid.RLELossless, lambda frame: encode_rle(pack_bits(frame))),
    ],
    ids=["deflate", "RLE of bytes", "RLE of bits"],
)
def test_compressed_binary_frames_are_decoded(seg_path, syntax, encode_frame):
    seg = pydicom.dcmread(seg_path)
    seg.PixelData = encapsulate([encode_frame(frame) for frame in seg.pixel_array])
    seg["PixelData"].VR = "OB"
    seg["PixelData"].is_undefined_length = True
    seg.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(seg_path, seg, implicit_vr=False, little_endian=True, force_encoding=True)
    assert np.array_equal(read_label(seg_path)[0], MASK)


def test_segments_are_matched_by_name(seg_path):
    assert np.array_equal(read_label(seg_path, classes=["Gland", "Lesion"])[0], (3 - MASK) % 3)
