"""Portable file names, and atomic writes in UTF-8."""

import errno
import hashlib
import json
import math
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

TEMPORARY_PREFIX = ".partial-"

_RESERVED_CHARACTERS = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f]|^[.\s]+|[.\s]+$')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_MAX_NAME_BYTES = 180  # with suffixes and the temporary prefix, a name stays within the usual 255 bytes
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)?")
_PROBE_BYTES = 4096  # one file system block
_CAPACITY_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def hash_text(text: str) -> str:
    """Return the first eight hexadecimal digits of the SHA-256 digest of `text`."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]


def hash_file(path: Path) -> str:
    """Return the SHA-256 digest of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def encode_file_name(text: str) -> str:
    """Return the path string whose bytes on disk are `text` in UTF-8, under any locale."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def decode_file_name(name: str) -> str:
    """Return the text of a path string, with its bytes decoded as UTF-8. It inverts `encode_file_name`."""
    return os.fsencode(name).decode(errors="surrogateescape")


def to_file_name(case_id: str) -> str:
    """Return the file name, without suffix, of a case's outputs. An id that is a portable name is unchanged."""
    # Under an ASCII locale, an id from a file name holds its UTF-8 bytes as surrogates.
    case_id = case_id.encode(errors="surrogateescape").decode(errors="surrogateescape")
    name = _RESERVED_CHARACTERS.sub("_", case_id).encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
    if _WINDOWS_DEVICE.match(name):
        name = f"_{name}"
    if not name or name != case_id:
        name = f"{name}-{hash_text(case_id)}"  # the hash distinguishes `a/b` from `a_b`
    return encode_file_name(name)


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write to, and rename it to `path` if the block succeeds.

    Raises:
        OSError: naming `path`, if the disk, quota or file size limit is exhausted, even where the writer ignored that.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{secrets.token_hex(4)}-{path.name}")
    try:
        yield temporary_path
        _validate_and_sync(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        if error.errno in _CAPACITY_ERRORS and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def _validate_and_sync(path: Path) -> None:
    """Detect a short write: a file that was truncated by a capacity limit cannot be extended either."""
    with path.open("rb+") as file:
        size = file.seek(0, os.SEEK_END)
        file.write(secrets.token_bytes(_PROBE_BYTES))  # random, so that a compressing file system must allocate it
        file.flush()
        file.truncate(size)
        os.fsync(file.fileno())


def write_json(path: str | Path, value: Any) -> None:
    """Write strict JSON: NaN and infinity become null, paths become strings, and arrays become lists."""
    text = json.dumps(_to_json_value(value), indent=2, ensure_ascii=False) + "\n"
    with atomic_path(path) as temporary_path:
        # backslashreplace writes the surrogates of an undecodable file name as valid JSON escapes.
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_csv(path: str | Path, dataframe: pd.DataFrame) -> None:
    """Write a table. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(format_csv(dataframe).encode(errors="surrogateescape"))


def format_csv(dataframe: pd.DataFrame) -> str:
    """Return the text that `write_csv` writes."""
    return dataframe.apply(_escape_column).rename(columns=_escape_formula).to_csv(index=False, lineterminator="\n")


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `write_csv` adds."""
    return cell[1:] if cell.startswith("'") and _escape_formula(cell[1:]) == cell else cell


def _escape_column(column: pd.Series) -> pd.Series:
    return column if column.dtype.kind in "biuf" else column.map(_escape_formula)


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
