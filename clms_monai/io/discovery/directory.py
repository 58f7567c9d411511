"""Cases from a directory: scans with or without labels, nnU-Net's layout, or a PACS export."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from clms_monai.errors import InputError
from clms_monai.io.cases import Case, CaseCandidate, assign_case_ids
from clms_monai.io.discovery.layout import parse_directory
from clms_monai.io.discovery.nnunet_layout import group_channel_files
from clms_monai.io.discovery.pairing import attach_labels, find_labels, validate_directory_roles
from clms_monai.io.filesystem import list_files
from clms_monai.io.formats import suffixes
from clms_monai.io.redaction import redact_ids
from clms_monai.io.validation import format_truncated_list
from clms_monai.redaction import get_logger, register_path

logger = get_logger(__name__)

_DETACHED_DATA_SUFFIXES = (".raw", ".zraw")  # the voxel files of .mhd and .nhdr headers


def read_directory(
    root: Path, series: str | None, channel_count: int | None = None, *, model_channel_count: int = 1
) -> list[Case]:
    """Return the cases below `root`, and log the files that were skipped.

    Args:
        root: the directory to search at every depth.
        series: selects DICOM series by description, number or UID.
        channel_count: the number of channels that an nnU-Net `dataset.json` declares.
        model_channel_count: see `find_cases`.
    """
    all_files = list_files(root)
    dicom_files = suffixes.filter_dicom_files(all_files)
    image_files = [path for path in all_files if suffixes.get_suffix(path) in suffixes.VOLUMES + suffixes.IMAGES_2D]
    skipped = _count_unsupported_files(set(all_files).difference(dicom_files, image_files))

    dicom_candidates: list[CaseCandidate] = []
    phi_tokens: frozenset[str] = frozenset()
    if dicom_files:
        from clms_monai.io.discovery.pacs import find_pacs_cases
        from clms_monai.io.formats.dicom.series import index_files

        index = index_files(dicom_files)
        dicom_candidates = find_pacs_cases(root, index, series, skipped)
        # Converted scans and labels are often named after the patient too.
        phi_tokens = frozenset(token for indexed_series in index.series for token in indexed_series.phi_tokens)
        for path in image_files:
            register_path(path, phi_tokens)

    dicom_cases = [candidate.case for candidate in dicom_candidates]
    labels = find_labels(root, image_files)
    scans = _filter_scans(root, [path for path in image_files if path not in labels], dicom_cases, skipped)
    validate_directory_roles(root, scans, list(labels))
    file_candidates = _create_file_candidates(root, scans, channel_count, model_channel_count, phi_tokens)
    cases = attach_labels(root, assign_case_ids(dicom_candidates + file_candidates), labels)

    all_labels = {*labels, *(case.label for case in dicom_cases if case.label)}
    unused_labels = sorted(all_labels - {case.label for case in cases})
    if unused_labels:
        paths = format_truncated_list(path.relative_to(root) for path in unused_labels)
        description = f"masks that do not pair one-to-one with a scan ({paths}; pair them in a manifest)"
        skipped[description] = len(unused_labels)
    _report_search(root, cases, skipped)
    return cases


def _count_unsupported_files(paths: set[Path]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for path in paths:
        suffix = path.suffix.lower()
        if suffix in _DETACHED_DATA_SUFFIXES:
            continue
        # A long or capitalised suffix, as in `Doe.Jane`, may be part of a patient's name.
        is_file_type = re.fullmatch(r"\.([a-z]{1,4}|[A-Z]{1,3})", path.suffix)
        counts[f"{suffix} files" if is_file_type else "other files"] += 1
    return counts


def _filter_scans(root: Path, files: Sequence[Path], dicom_cases: Sequence[Case], skipped: Counter[str]) -> list[Path]:
    """Return `files` without screenshots, icons and volumes derived from a DICOM series. Count those in `skipped`."""
    series_directories = {file.parent for case in dicom_cases for file in case.dicom_files} - {root}
    dicom_directories = set(series_directories)
    for directory in series_directories:
        dicom_directories.update(directory.parents)

    volumes = []
    images_2d = []
    for path in files:
        if suffixes.get_suffix(path) in suffixes.IMAGES_2D:
            images_2d.append(path)
        elif path.parent in series_directories or _is_named_after_directory(path, dicom_directories):
            skipped["volumes that accompany a DICOM series"] += 1
        else:
            volumes.append(path)
    if not volumes and not dicom_cases:
        return images_2d
    skipped["2D images beside volumes or DICOM (list them in a manifest to use them)"] += len(images_2d)
    return volumes


def _is_named_after_directory(path: Path, directories: set[Path]) -> bool:
    """Return whether the stem of `path` starts with the name of a sibling in `directories`, as `p1_zones` for `p1`."""
    stem = suffixes.get_stem(path)
    prefixes = [stem[: separator.start()] for separator in re.finditer(r"[ ._-]", stem)]
    return any(path.parent / name in directories for name in [stem, *prefixes] if name)


def _create_file_candidates(
    root: Path, scans: Sequence[Path], channel_count: int | None, model_channel_count: int, phi_tokens: frozenset[str]
) -> list[CaseCandidate]:
    scans_by_directory = defaultdict(list)
    for path in scans:
        scans_by_directory[path.parent].append(path)
    candidates = []
    for directory, paths in scans_by_directory.items():
        relative_directory = directory.relative_to(root)
        parsed_directory = parse_directory(relative_directory)
        named_scans = list(group_channel_files(paths, channel_count, model_channel_count).items())
        if not named_scans:
            named_scans = [(suffixes.get_stem(path), (path,)) for path in paths]
        for name, images in named_scans:
            qualified_name = "_".join([*parsed_directory.parts, name])
            full_name = "_".join([*relative_directory.parts, name])
            full_name_with_suffix = full_name + suffixes.get_suffix(images[0]).replace(".", "_")
            ids = [name, qualified_name, full_name, full_name_with_suffix]
            case = Case("", images, split=parsed_directory.split)
            candidates.append(CaseCandidate(case, redact_ids(ids, phi_tokens, full_name_with_suffix)))
    return candidates


def _report_search(root: Path, cases: Sequence[Case], skipped: Counter[str]) -> None:
    """Log the `cases` and the `skipped` files. Raise `InputError` if there is no case."""
    entries = [f"{description}: {count}" for description, count in sorted(skipped.items()) if count]
    skipped_text = f"Skipped {format_truncated_list(entries, 30)}." if entries else ""
    if not cases:
        raise InputError(f"{root}: holds no scans in a supported format. {skipped_text}".strip())
    logger.info("Found %d scans: %s.", len(cases), format_truncated_list((case.id for case in cases), 5))
    if skipped_text:
        logger.warning("%s", skipped_text)
