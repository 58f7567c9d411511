"""The DICOM side of `clms_monai.redaction`: PHI tokens from headers, and case ids that contain none."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from clms_monai.errors import InputError
from clms_monai.io.formats import suffixes
from clms_monai.io.writing import hash_text
from clms_monai.redaction import contains_phi, create_phi_tokens, register_path

if TYPE_CHECKING:
    from pydicom import Dataset


@dataclass(frozen=True, repr=False)
class DicomIdentity:
    """The PHI tokens and the series UID of a DICOM file. Both are empty for any other format."""

    phi_tokens: frozenset[str] = frozenset()
    series_uid: str = ""


def extract_phi_tokens(header: Dataset) -> frozenset[str]:
    """Return the tokens of the patient's name and birth date in `header`."""
    return create_phi_tokens(
        str(header.get("PatientName") or ""),
        str(header.get("PatientID") or ""),
        str(header.get("PatientBirthDate") or ""),
    )


def read_dicom_identity(path: Path) -> DicomIdentity:
    """Return the identity in the first readable DICOM header at or below `path`, and register `path` for redaction."""
    if suffixes.get_suffix(path) not in ("", *suffixes.DICOM):
        return DicomIdentity()

    from clms_monai.io.formats.dicom.files import read_header, translate_dicom_errors

    for file in _iterate_files(path):
        try:
            if not suffixes.is_dicom(file):
                continue
            with translate_dicom_errors(file):
                header = read_header(file)
                identity = DicomIdentity(extract_phi_tokens(header), str(header.get("SeriesInstanceUID") or ""))
        except InputError:
            continue  # reading the case reports the unreadable file
        if identity.series_uid:  # a DICOMDIR has none
            register_path(file, identity.phi_tokens)
            return identity
    return DicomIdentity()


def redact_ids(ids: Sequence[str], phi_tokens: frozenset[str], unique_text: str) -> list[str]:
    """Return the candidate `ids` that contain no PHI. If any was removed, append an id hashed from `unique_text`."""
    if not phi_tokens:
        return list(ids)
    safe_ids = [case_id for case_id in ids if not contains_phi(case_id, phi_tokens)]
    if len(safe_ids) < len(ids):
        safe_ids.append(create_hashed_id(unique_text))
    return safe_ids


def create_hashed_id(unique_text: str) -> str:
    """Return the id of a case whose path names the patient."""
    return f"scan-{hash_text(unique_text)}"


def _iterate_files(path: Path) -> Iterator[Path]:
    """Yield `path`, then the files below it in sorted order. Subdirectories are listed only when they are reached."""
    yield path
    visited = set()
    for parent, directory_names, file_names in os.walk(path, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:
            directory_names.clear()
            continue
        visited.add(real_parent)
        directory_names.sort()
        for name in sorted(file_names):
            yield Path(parent, name)
