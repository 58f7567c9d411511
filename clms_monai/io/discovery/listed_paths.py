"""Paths that a manifest or `dataset.json` lists: their location, and the case ids derived from them."""

import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath

from clms_monai.io.cases import Case, CaseCandidate, assign_case_ids
from clms_monai.io.formats.suffixes import get_stem
from clms_monai.io.redaction import read_dicom_identity, redact_ids
from clms_monai.io.writing import encode_file_name
from clms_monai.redaction import register_path


def resolve_listed_path(text: str, directory: Path) -> Path:
    """Return the path that `text` denotes in a manifest in `directory`. `text` may use Windows syntax."""
    text = encode_file_name(text.strip('"'))  # Explorer's "Copy as path" adds quotes
    windows_path = PureWindowsPath(text)
    if os.name == "nt" or not windows_path.drive or text.startswith("/"):
        return directory / os.path.expanduser(text.replace("\\", "/"))
    # The drive does not exist on this system, but the data may have moved together with the manifest.
    parent_names = [part.casefold() for part in windows_path.parts[:-1]]
    if directory.name.casefold() in parent_names:
        start = parent_names.index(directory.name.casefold()) + 1
        return directory.joinpath(*windows_path.parts[start:])
    return Path(text)


def assign_listed_case_ids(cases: Sequence[Case], id_paths: Iterable[Path] | None = None) -> list[Case]:
    """Name each case that has an empty id after its path, and register the paths of all cases for redaction.

    One header of each DICOM scan is read. No other scan and no label is opened.

    Args:
        cases: the listed cases.
        id_paths: for each case, the path to derive its id from. Defaults to the first image.
    """
    if id_paths is None:
        id_paths = [case.images[0] for case in cases]
    get_identity = cache(read_dicom_identity)  # many rows may name the same directory
    candidates = []
    for case, id_path in zip(cases, id_paths, strict=True):
        identities = [get_identity(image) for image in case.images]
        phi_tokens = frozenset(token for identity in identities for token in identity.phi_tokens)
        for path in (*case.images, case.label):
            if path and phi_tokens:
                register_path(path, phi_tokens)
        if case.id:
            ids = [encode_file_name(case.id)]
        else:
            series_uids = [identity.series_uid for identity in identities]
            unique_text = " ".join([*series_uids, id_path.name, case.series or ""])
            ids = redact_ids(_create_path_ids(id_path, case.series), phi_tokens, unique_text)
        candidates.append(CaseCandidate(case, ids))
    return assign_case_ids(candidates)


def _create_path_ids(path: Path, series: str | None) -> list[str]:
    """Return the stem of `path`, then the stem prefixed with more and more parents, then the stem with `series`."""
    parts = [part for part in path.parent.parts[1:] if part != ".."]
    parts.append(get_stem(path))
    ids = ["_".join(parts[-count:]) for count in range(1, len(parts) + 1)]
    if series:
        ids.append(f"{ids[0]}_{encode_file_name(series)}")
    return ids
