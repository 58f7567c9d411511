"""Single DICOM files: their headers, and the frames that they hold."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, FileDataset, uid

from clms_monai.io.formats.dicom.pixels import PIXEL_DATA_KEYWORDS, decode_pixels
from clms_monai.io.redaction import extract_phi_tokens
from clms_monai.io.validation import translate_decoder_errors, validate_voxel_count
from clms_monai.redaction import register_path

_TRANSFER_SYNTAXES = {  # by (implicit VR, little endian)
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


@contextmanager
def translate_dicom_errors(name: object) -> Iterator[None]:
    """Convert any decoding error to an InputError that refers to the file as `name`."""
    with translate_decoder_errors(name, "DICOM"), suppress_pydicom_warnings():
        yield


@contextmanager
def suppress_pydicom_warnings() -> Iterator[None]:
    """Suppress the warnings about invalid values, which quote names and birth dates."""
    with warnings.catch_warnings(action="ignore"), pydicom.config.disable_value_validation():
        yield


def read_header(path: Path) -> FileDataset:
    """Read all but the pixel data, and register `path` for redaction. Call it within `translate_dicom_errors`."""
    header = pydicom.dcmread(path, defer_size=4096, force=True)
    if "TransferSyntaxUID" not in header.file_meta:  # some archives store the bare data set
        header.file_meta.TransferSyntaxUID = _TRANSFER_SYNTAXES[header.original_encoding]  # type: ignore[index]
    register_path(path, extract_phi_tokens(header))
    return header


def get_object_type(header: Dataset) -> str:
    """Return `image`, `SEG`, `RTSTRUCT`, `other` (such as reports and directories), or `damaged`."""
    sop_class = uid.UID(header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID") or "")
    has_pixels = any(keyword in header for keyword in PIXEL_DATA_KEYWORDS)
    if sop_class == uid.RTStructureSetStorage or header.get("Modality") == "RTSTRUCT":
        return "RTSTRUCT"
    if has_pixels and "SegmentSequence" in header:
        return "SEG"
    if has_pixels:
        return "other" if header.get("Modality") == "RTDOSE" else "image"
    is_truncated = not sop_class or "Image Storage" in sop_class.name or "Rows" in header or len(header) < 3
    return "damaged" if is_truncated and "Spectroscopy" not in sop_class.name else "other"


def read_pixels(path: Path, dataset: Dataset) -> np.ndarray:
    """Return the stored values as (frames, rows, columns, samples). Call it within `translate_dicom_errors`."""
    deferred_elements = {keyword: dataset.get_item(keyword, keep_deferred=True) for keyword in PIXEL_DATA_KEYWORDS}
    pixels = decode_pixels(path, dataset, get_frame_count(dataset))
    # Restore the deferred elements, so that `dataset` does not keep the pixel data in memory.
    for keyword, element in deferred_elements.items():
        if element is not None:
            dataset[keyword] = element
    return pixels


def get_frame_count(header: Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


@dataclass(frozen=True, eq=False)
class Frame:
    """One plane of a file. Classic files have their attributes at the top; enhanced ones, in functional groups."""

    path: Path
    header: Dataset
    index: int

    def __str__(self) -> str:
        if get_frame_count(self.header) == 1:
            return self.path.name
        return f"frame {self.index + 1} of {self.path.name}"

    def get_functional_group(self, sequence: str) -> Dataset:
        """Return the item of the functional group `sequence`: per-frame, else shared, else the whole header."""
        per_frame_groups = self.header.get("PerFrameFunctionalGroupsSequence")
        if per_frame_groups and per_frame_groups[self.index].get(sequence):
            return per_frame_groups[self.index][sequence][0]
        shared_groups = self.header.get("SharedFunctionalGroupsSequence")
        if shared_groups and shared_groups[0].get(sequence):
            return shared_groups[0][sequence][0]
        return self.header

    @cached_property
    def position(self) -> np.ndarray | None:
        """The centre of the first pixel, (3,), in LPS."""
        return _parse_decimals(self.get_functional_group("PlanePositionSequence").get("ImagePositionPatient"), 3)

    @cached_property
    def orientation(self) -> np.ndarray | None:
        """The unit vectors along a row and down a column, (2, 3), in LPS."""
        group = self.get_functional_group("PlaneOrientationSequence")
        cosines = _parse_decimals(group.get("ImageOrientationPatient"), 6)
        return None if cosines is None or not cosines.any() else cosines.reshape(2, 3)

    @cached_property
    def spacing(self) -> np.ndarray | None:
        """Millimetres along a row and down a column, (2,); DICOM stores them in the opposite order."""
        group = self.get_functional_group("PixelMeasuresSequence")
        value = group.get("PixelSpacing") or self.header.get("ImagerPixelSpacing")
        spacing = _parse_decimals(value, 2)
        return None if spacing is None or spacing.min() <= 0 else spacing[::-1]

    @cached_property
    def nominal_slice_distance(self) -> float:
        """The slice distance that the header states, for use when there is only one position."""
        measures = self.get_functional_group("PixelMeasuresSequence")
        return abs(float(measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 1))

    @cached_property
    def has_position(self) -> bool:
        return self.position is not None and self.orientation is not None


def read_frames(name: object, path: Path, header: Dataset) -> list[Frame]:
    """Return the frames of the file `path`. Errors refer to it as `name`."""
    validate_voxel_count(name, (header.Columns, header.Rows, get_frame_count(header)))
    return [Frame(path, header, index) for index in range(get_frame_count(header))]


def _parse_decimals(value: Any, count: int) -> np.ndarray | None:
    return np.array(value, dtype=float).reshape(count) if value else None
