"""Validation that links, manifests and file headers do not refer to files outside a directory."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from clms_monai.errors import InputError
from clms_monai.io import Case
from clms_monai.io.filesystem import list_files
from clms_monai.io.formats import suffixes

_UPLOAD_SUFFIXES = (*suffixes.NIFTI, ".seg.nrrd", ".nrrd", *suffixes.IMAGES_2D)
_DATA_FILE_FIELD = re.compile(rb"\s*(?:data ?file\s*:|ElementDataFile\s*[=:])\s*(.*?)\s*", re.IGNORECASE | re.DOTALL)


def is_inside(path: Path, directory: Path) -> bool:
    return path.resolve().is_relative_to(directory.resolve())


def validate_case_confinement(case: Case, directory: Path) -> None:
    """Raise `InputError` if reading `case` would open a file outside `directory`."""
    for image_path in case.images:
        # The iterator is lazy, so a header is opened only after its own path has been validated.
        if not all(is_inside(path, directory) for path in iterate_image_files(image_path)):
            raise InputError(f"case {case.id}: {image_path} leads outside {directory}. Copy the scan there.")


def validate_upload(path: Path) -> None:
    """Raise `InputError` unless `path` is one file that contains its own voxels."""
    if not path.is_file() or suffixes.get_suffix(path) not in _UPLOAD_SUFFIXES:
        raise InputError("The upload must be one NIfTI, NRRD or 2D image file, with its usual extension.")
    if _read_data_file_name(path) is not None:
        raise InputError("The upload's header refers to another file. Save it as one .nrrd or .nii.gz file.")


def iterate_image_files(image_path: Path) -> Iterator[Path]:
    """Yield `image_path`, then the files in it or the data file that its header names."""
    yield image_path
    if image_path.is_dir():
        yield from list_files(image_path)
    elif image_path.is_file() and (name := _read_data_file_name(image_path)) is not None:
        if name.startswith("LIST") or "%" in name:
            raise InputError(f"{image_path}: stores its voxels in several files. Save it as one file.")
        yield image_path.parent / name


def _read_data_file_name(path: Path) -> str | None:
    """Return the name of the detached data file in an NRRD or MetaImage header, or None if there is none."""
    suffix = suffixes.get_suffix(path)
    if suffix not in suffixes.ITK:
        return None
    is_nrrd = suffix in suffixes.NRRD
    previous_line = ""
    # Some readers end a line at a lone CR. A field after one therefore counts, and a blank line after one does not.
    with path.open(encoding="latin-1", newline="") as file:
        for line in file:
            if match := _DATA_FILE_FIELD.fullmatch(line.encode("latin-1")):
                is_inline = not is_nrrd and match[1].upper() == b"LOCAL"
                return None if is_inline else os.fsdecode(match[1])
            if is_nrrd and previous_line.endswith("\n") and line in ("\n", "\r\n"):
                break
            previous_line = line
    return None
