"""Writing masks as DICOM SEG, with highdicom."""

import copy
import hashlib
import io
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from clms_monai.errors import InputError
from clms_monai.io.cases import Case
from clms_monai.io.class_matching import MAX_SEGMENT_NAME_LENGTH
from clms_monai.io.formats.dicom.files import translate_dicom_errors
from clms_monai.io.formats.dicom.scan import DicomScan, read_scan
from clms_monai.io.formats.dicom.seg_reader import LABEL_VALUE_PREFIX

_PRODUCT = "clms-monai"
_TISSUE = Code("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_FIRST_BULK_GROUP = 0x5400  # waveforms, overlays and pixel data have this group number or a higher one
_REQUIRED_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
# Anonymisers remove these or set values that highdicom rejects, so they are copied after its validation.
_COPIED_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber", "ReferringPhysicianName"),
)


def read_source_scan(case: Case) -> DicomScan:
    """Read the headers of the series of `case`. Raise an InputError if a SEG cannot refer to that series."""
    scan = read_scan(case.images[0], case.series, case.dicom_files)
    headers = _get_file_headers(scan)
    missing = sorted({keyword for header in headers for keyword in _REQUIRED_KEYWORDS if not header.get(keyword)})
    if missing:
        raise InputError(f"{scan.name}: has no {', '.join(missing)}, which a DICOM SEG must refer to. Write NIfTI.")
    if len(headers) > 1 and "PerFrameFunctionalGroupsSequence" in headers[0]:
        raise InputError(f"{scan.name}: a DICOM SEG cannot refer to several multi-frame files. Write NIfTI.")
    return scan


def write_seg(path: Path, mask: np.ndarray, case: Case, segments: Mapping[int, str]) -> None:
    """Write a binary SEG with one frame for each segment and slice, including the empty ones.

    Args:
        path: the output file.
        mask: uint8, (*spatial), on the grid of the scan.
        case: identifies the source series.
        segments: the name of each non-zero value of `mask`.
    """
    scan = read_source_scan(case)
    headers = _get_file_headers(scan)
    header = headers[0]
    # The standard requires the segments of a binary SEG to be numbered 1, 2, 3…
    segment_numbers = np.zeros(256, np.uint8)
    segment_numbers[list(segments)] = range(1, len(segments) + 1)
    planes = segment_numbers[mask.reshape(scan.grid.shape_3d).T]
    if len(headers) == 1:  # highdicom expects the frame order of a multi-frame source file
        planes = planes[np.argsort([frame.index for frame in scan.frames])]
    # The UIDs are derived from the content, so that the same mask of the same scan gives the same file.
    content = [str(header.SOPInstanceUID), hashlib.sha256(planes.tobytes()).hexdigest(), repr(dict(segments))]
    buffer = io.BytesIO()
    with translate_dicom_errors(scan.name):
        seg = hd.seg.Segmentation(
            source_images=[_prepare_source_header(source, scan) for source in headers],
            pixel_array=np.ascontiguousarray(planes),
            segmentation_type="BINARY",
            segment_descriptions=_describe_segments(segments),
            series_instance_uid=generate_uid(entropy_srcs=[*content, "series"]),
            sop_instance_uid=generate_uid(entropy_srcs=[*content, "instance"]),
            series_number=1000 + int(header.get("SeriesNumber") or 0) % 1_000_000,
            instance_number=1,
            manufacturer=_PRODUCT,
            manufacturer_model_name=_PRODUCT,
            software_versions=version(_PRODUCT),
            device_serial_number="0",
            omit_empty_frames=False,
            series_description="Automatic segmentation (research use)",
        )
        for keyword in _COPIED_KEYWORDS:
            setattr(seg, keyword, str(header.get(keyword) or ""))
        _make_deterministic(seg, generate_uid(entropy_srcs=[*content, "dimensions"]))
        seg.save_as(buffer)
    path.write_bytes(buffer.getvalue())  # pydicom would re-raise an OSError without its errno


def _get_file_headers(scan: DicomScan) -> list[Dataset]:
    return list({frame.path: frame.header for frame in scan.frames}.values())


def _describe_segments(segments: Mapping[int, str]) -> list[hd.seg.SegmentDescription]:
    algorithm = hd.AlgorithmIdentificationSequence(_PRODUCT, _ARTIFICIAL_INTELLIGENCE, version(_PRODUCT))
    descriptions = []
    for number, (value, name) in enumerate(segments.items(), start=1):
        label = name[:MAX_SEGMENT_NAME_LENGTH].replace("\\", " ")  # a backslash separates DICOM values
        description = hd.seg.SegmentDescription(number, label, _TISSUE, _TISSUE, "AUTOMATIC", algorithm)
        if value != number:
            description.SegmentDescription = f"{LABEL_VALUE_PREFIX}{value}"
        descriptions.append(description)
    return descriptions


def _prepare_source_header(header: Dataset, scan: DicomScan) -> Dataset:
    """Return a copy of `header` in UTF-8, with the attributes that highdicom requires and the geometry of `scan`."""
    tags = [tag for tag in header.keys() if not tag.is_private and tag.group < _FIRST_BULK_GROUP]  # noqa: SIM118
    source = copy.deepcopy(Dataset({tag: header[tag] for tag in tags}))
    source.file_meta = header.file_meta
    # pydicom decodes nested text lazily, and would write undecoded bytes unchanged under the new character set.
    source.decode()
    source.SpecificCharacterSet = "ISO_IR 192"  # UTF-8, which can encode any class name
    source.Modality = header.get("Modality") or "OT"
    for keyword in _COPIED_KEYWORDS:
        setattr(source, keyword, None)
    if scan.frames[0].has_position:
        _set_geometry(source, scan)
    return source


def _set_geometry(source: Dataset, scan: DicomScan) -> None:
    first_frame = scan.frames[0]
    default_uid = generate_uid(entropy_srcs=[str(source.SeriesInstanceUID)])
    source.FrameOfReferenceUID = first_frame.header.get("FrameOfReferenceUID") or default_uid
    measures = orientation = source
    if "PerFrameFunctionalGroupsSequence" in source:
        measures = Dataset()
        orientation = Dataset()
        shared_groups = Dataset()
        shared_groups.PixelMeasuresSequence = [measures]
        shared_groups.PlaneOrientationSequence = [orientation]
        source.SharedFunctionalGroupsSequence = [shared_groups]
    slice_spacing = abs(np.linalg.det(scan.grid.affine)) / scan.grid.spacing[:2].prod()
    measures.PixelSpacing = [f"{spacing:.9g}" for spacing in scan.grid.spacing[1::-1]]
    measures.SliceThickness = measures.SpacingBetweenSlices = f"{slice_spacing:.9g}"
    source_orientation = first_frame.get_functional_group("PlaneOrientationSequence")
    orientation.ImageOrientationPatient = source_orientation.ImageOrientationPatient


def _make_deterministic(seg: Dataset, dimension_organization_uid: str) -> None:
    """Replace the timestamps and random UIDs that highdicom generates."""
    for item in (*seg.get("DimensionOrganizationSequence", ()), *seg.get("DimensionIndexSequence", ())):
        item.DimensionOrganizationUID = dimension_organization_uid
    seg.ContentDate = seg.StudyDate or "19700101"
    seg.ContentTime = seg.StudyTime or "000000"
    for keyword in ("InstanceCreationDate", "InstanceCreationTime", "SeriesDate", "SeriesTime"):
        seg.pop(keyword, None)
    seg.pop("ContributingEquipmentSequence", None)
