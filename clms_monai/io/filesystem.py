"""Traversal of a data directory."""

import os
import re
from pathlib import Path

from clms_monai.errors import InputError
from clms_monai.io import validation
from clms_monai.redaction import get_logger

logger = get_logger(__name__)

# A directory that has all files of one row is a command's output. Its masks and figures are not scans.
_OUTPUT_SIGNATURES = (
    ("predictions.json",),
    ("results.json", "cases.csv"),
    ("configs/metadata.json",),
)
# `check` may write beside the scans, so only its own files are excluded.
_CHECK_TABLE_NAMES = {"sites.csv", "scans.csv"}
_CHECK_OUTPUT_PATTERN = re.compile(r"sites\.csv|scans\.csv|contact_sheet(_\d+)?\.png")
_SYSTEM_DIRECTORIES = ("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def list_files(directory: Path) -> list[Path]:
    """Return the files below `directory` in a deterministic order, without hidden files and earlier outputs.

    Symbolic links are followed, and each directory is visited once.
    """
    files: list[Path] = []
    visited = {os.path.realpath(directory)}
    for parent, directory_names, file_names in os.walk(directory, onerror=_raise_listing_error, followlinks=True):
        included_names = []
        for name in sorted(directory_names):
            target = os.path.realpath(os.path.join(parent, name))
            if target in visited or name.startswith(".") or name in _SYSTEM_DIRECTORIES:
                continue
            if _is_command_output(Path(parent, name)):
                logger.info("Skipped %s, which holds the output of a command.", Path(parent, name))
            else:
                visited.add(target)
                included_names.append(name)
        directory_names[:] = included_names
        if _CHECK_TABLE_NAMES.issubset(file_names):
            file_names = [name for name in file_names if not _CHECK_OUTPUT_PATTERN.fullmatch(name)]
        files += [Path(parent, name) for name in sorted(file_names) if not name.startswith(".")]
        if len(files) > validation.MAX_FILES:
            raise InputError(f"{directory}: holds more than {validation.MAX_FILES:,} files. Choose a subdirectory.")
    return files


def _raise_listing_error(error: OSError) -> None:
    raise InputError(f"{error.filename}: cannot list this directory ({error.strerror}).") from error


def _is_command_output(directory: Path) -> bool:
    if directory.name.endswith(".run"):
        return True
    return any(all(os.path.isfile(directory / name) for name in names) for names in _OUTPUT_SIGNATURES)
