"""Detection of a file's format from its name and first bytes."""

import re
from collections.abc import Sequence
from pathlib import Path

from clms_monai.io.validation import translate_decoder_errors

NIFTI = (".nii.gz", ".nii")
NRRD = (".seg.nrrd", ".nrrd", ".nhdr")
METAIMAGE = (".mha", ".mhd")
ITK = NRRD + METAIMAGE
VOLUMES = NIFTI + ITK
IMAGES_2D = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif")
DICOM = (".seg.dcm", ".dcm", ".dicom", ".ima")
FORMAT_NAMES = "NIfTI, NRRD, MetaImage, DICOM, PNG, JPEG, TIFF, BMP and GIF"
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
MANIFESTS = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".json")


def get_suffix(path: Path) -> str:
    """Return the image extension of `path` in lower case, such as `.nii.gz`, or an empty string if it has none."""
    name = path.name.lower()
    return next((suffix for suffix in VOLUMES + IMAGES_2D + DICOM if name.endswith(suffix)), "")


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file. A file without an image extension is identified by its first bytes."""
    if get_suffix(path) or not path.is_file():
        return get_suffix(path) in DICOM
    with translate_decoder_errors(path, "DICOM"), path.open("rb") as file:
        first_bytes = file.read(132)
    if first_bytes[128:] == b"DICM":
        return True
    # Without the preamble, a file starts with one of the first elements of group 2 or 8.
    return first_bytes[:2] in (b"\x02\0", b"\x08\0") and first_bytes[3:4] == b"\0"


def filter_dicom_files(paths: Sequence[Path]) -> list[Path]:
    """Return the DICOM files of `paths`, and files with the same name pattern, which may be truncated slices."""
    patterns = {path: (path.parent, re.sub(r"\d+", "0", path.name)) for path in paths}
    dicom_patterns = {patterns[path] for path in paths if is_dicom(path)}
    return [path for path in paths if patterns[path] in dicom_patterns]


def get_stem(path: Path) -> str:
    """Return the name without its image extension. Other dots are kept, as in a DICOM UID."""
    return path.name[: len(path.name) - len(get_suffix(path))]
