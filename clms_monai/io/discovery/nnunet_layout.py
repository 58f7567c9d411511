"""nnU-Net's file names, in which `case_0000` and `case_0001` are two channels of one case."""

import re
from collections.abc import Sequence
from pathlib import Path

from clms_monai.errors import InputError
from clms_monai.io.formats import suffixes
from clms_monai.io.validation import format_truncated_list

_DIRECTORY_PATTERN = re.compile(r"images(tr|ts|val)", re.IGNORECASE)
_STEM_PATTERN = re.compile(r"(?P<case>.+)_(?P<channel>\d{4})")
_MAX_INFERRED_CHANNELS = 4  # for a single prefix; more numbers than this count cases


def create_channel_paths(directory: Path, case_name: str, suffix: str, channel_count: int) -> tuple[Path, ...]:
    """Return the path of each of the `channel_count` channels of `case_name`."""
    return tuple(directory / f"{case_name}_{index:04}{suffix}" for index in range(channel_count))


def group_channel_files(
    paths: Sequence[Path], channel_count: int | None, model_channel_count: int = 1
) -> dict[str, tuple[Path, ...]]:
    """Return the channel paths by case name, or an empty dict if the numbers in the names may count cases.

    Args:
        paths: all scans of one directory.
        channel_count: the number of channels that `dataset.json` declares, or None to infer it.
        model_channel_count: the number of channels that the model takes. It applies outside nnU-Net's directories.
    """
    directory = paths[0].parent
    if not _DIRECTORY_PATTERN.fullmatch(directory.name):
        return _group_complete_cases(paths, model_channel_count)
    suffix_by_case: dict[str, str] = {}
    channel_indices = []
    for path in paths:
        stem = suffixes.get_stem(path)
        match = _STEM_PATTERN.fullmatch(stem)
        if not match:
            return {}
        suffix_by_case.setdefault(match["case"], path.name.removeprefix(stem))
        channel_indices.append(int(match["channel"]))

    if channel_count is None:
        channel_count = max(channel_indices) + 1
        lacks_first_channel = channel_indices.count(0) < len(suffix_by_case)
        if lacks_first_channel or (len(suffix_by_case) == 1 and channel_count > _MAX_INFERRED_CHANNELS):
            return {}

    groups = {
        name: create_channel_paths(directory, name, suffix, channel_count) for name, suffix in suffix_by_case.items()
    }
    unused_paths = set(paths).difference(*groups.values())
    if unused_paths:
        names = format_truncated_list(sorted(path.name for path in unused_paths))
        raise InputError(
            f"{directory}: each case has {channel_count} channel file(s) with one extension, and these files are "
            f"none of them: {names}. Remove them, or correct channel_names in dataset.json."
        )
    return groups


def _group_complete_cases(paths: Sequence[Path], channel_count: int) -> dict[str, tuple[Path, ...]]:
    """Return the channel paths by case name if `paths` are volumes, and exactly `channel_count` files of each case."""
    if channel_count == 1:
        return {}
    groups = {}
    for path in paths:
        stem = suffixes.get_stem(path)
        match = _STEM_PATTERN.fullmatch(stem)
        if not match or suffixes.get_suffix(path) not in suffixes.VOLUMES:
            return {}
        groups[match["case"]] = create_channel_paths(
            path.parent, match["case"], path.name.removeprefix(stem), channel_count
        )
    return groups if set(paths) == set().union(*groups.values()) else {}
