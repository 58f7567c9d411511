"""Identification of the labels in a directory, and their assignment to scans."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clms_monai.errors import InputError
from clms_monai.io.cases import Case
from clms_monai.io.discovery.layout import PairingKey, ParsedFile, parse_directory, parse_file
from clms_monai.io.formats import suffixes
from clms_monai.io.validation import format_truncated_list


def find_labels(root: Path, files: Sequence[Path]) -> dict[Path, ParsedFile]:
    """Return those of the `files` below `root` whose path marks them as labels."""
    parsed_files = {path: parse_file(path.relative_to(root)) for path in files}
    scan_keys = {parsed.key for parsed in parsed_files.values() if not parsed.has_label_name}
    labels = {}
    for path, parsed in parsed_files.items():
        if parsed.directory.role == "label":
            is_label = True
        elif parsed.directory.role == "image":
            # In a directory of images, `gt_01` is a label only if the scan `01` exists.
            is_label = parsed.has_label_name and parsed.key in scan_keys
        else:
            is_label = parsed.has_label_name
        if is_label:
            labels[path] = parsed
    return labels


def validate_directory_roles(root: Path, scans: Sequence[Path], labels: Sequence[Path]) -> None:
    """Raise `InputError` if a directory of unknown role mirrors a sibling directory of images.

    Its files may be labels or further scans. In DRIVE, `1st_manual` holds the labels and `mask` the field of view.
    """
    names_by_directory = defaultdict(set)
    for path in scans:
        names_by_directory[path.parent].add(parse_file(Path(path.name)).name)
    image_directories_by_parent = defaultdict(list)
    unknown_directories = []
    for directory in names_by_directory:
        if directory == root:
            continue
        parsed = parse_directory(Path(directory.name))
        if parsed.role == "image":
            image_directories_by_parent[directory.parent].append(directory)
        elif parsed.parts:
            unknown_directories.append(directory)
    for directory in unknown_directories:
        for image_directory in image_directories_by_parent[directory.parent]:
            if _are_names_paired(names_by_directory[directory], names_by_directory[image_directory]):
                raise _create_ambiguous_directory_error(directory, image_directory, labels)


def attach_labels(root: Path, cases: Sequence[Case], labels: dict[Path, ParsedFile]) -> list[Case]:
    """Give each label to the scan of the same name, or to the only scan of its directory.

    A label that matches several scans is not assigned, nor are several labels that match one scan.
    """
    case_indices_by_key = defaultdict(set)
    for index, case in enumerate(cases):
        for key in _get_pairing_keys(root, case):
            case_indices_by_key[key].add(index)
    labels_by_case_index = defaultdict(list)
    for path, parsed in labels.items():
        case_indices = case_indices_by_key[parsed.key]
        if len(case_indices) == 1:
            (index,) = case_indices
            labels_by_case_index[index].append(path)
    labelled_cases = list(cases)
    for index, paths in labels_by_case_index.items():
        if len(paths) == 1:
            labelled_cases[index] = replace(cases[index], label=paths[0])
    return labelled_cases


def _get_pairing_keys(root: Path, case: Case) -> list[PairingKey]:
    """Return the keys of a label named after the scan, an unnamed label beside it, and one in its DICOM directory."""
    relative_path = case.images[0].relative_to(root)
    stem = suffixes.get_stem(relative_path)
    is_first_channel = stem.endswith("_0000") and not case.id.endswith("_0000")
    if is_first_channel:
        relative_path = relative_path.with_name(stem.removesuffix("_0000"))
    parsed = parse_file(relative_path)
    parts = parsed.directory.parts
    split = parsed.directory.split
    return [parsed.key, (parts, split, ""), ((*parts, relative_path.name), split, "")]


def _are_names_paired(names: set[str], image_names: set[str]) -> bool:
    """Return whether each of `names` equals one of `image_names`, or starts with the number of exactly one."""
    if names <= image_names:
        return True
    prefix_counts = Counter(map(_get_numbered_prefix, image_names))
    return all(prefix_counts[_get_numbered_prefix(name)] == 1 for name in names)


def _get_numbered_prefix(name: str) -> str:
    """Return `name` up to the end of its first number: `21` for both `21_training` and `21_manual1`."""
    match = re.match(r"\D*\d+", name)
    return match[0] if match else name


def _create_ambiguous_directory_error(directory: Path, image_directory: Path, labels: Sequence[Path]) -> InputError:
    label_directories = {path.parent for path in labels if path.parent.parent == directory.parent}
    candidate_names = sorted(f"{path.name}/" for path in {directory, *label_directories} - {image_directory})
    return InputError(
        f"{directory.parent}: the files in {directory.name}/ correspond to those in {image_directory.name}/, and may "
        f"be labels or further scans. Candidates for the labels: {format_truncated_list(candidate_names)}. "
        f"List the files in a manifest with the columns image and label, or set data to {image_directory} to use "
        "the scans without labels."
    )
