"""Cases from a `dataset.json` of the Medical Segmentation Decathlon, MONAI or nnU-Net."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from clms_monai.errors import InputError
from clms_monai.io.cases import SPLITS, Case, normalize_split
from clms_monai.io.discovery.directory import read_directory
from clms_monai.io.discovery.listed_paths import assign_listed_case_ids, resolve_listed_path
from clms_monai.io.discovery.nnunet_layout import create_channel_paths
from clms_monai.io.discovery.tables import read_manifest_text
from clms_monai.io.formats import suffixes
from clms_monai.io.validation import translate_decoder_errors

_IGNORE_LABEL_NAME = "ignore"


def read_dataset_json(path: Path) -> list[Case]:
    """Return the cases that `path` lists or, if it lists none as in nnU-Net v2, those in its directory."""
    with translate_decoder_errors(path, "a dataset.json"):
        try:
            content = json.loads(read_manifest_text(path))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: is not valid JSON ({error.msg}).") from error
        if isinstance(content, list):
            content = {"": content}
        if not isinstance(content, dict):
            raise InputError(f"{path}: must hold a JSON object or list, not {content!r}.")
        channel_count = len(content.get("channel_names") or content.get("modality") or ())
        label_names, ignore_value = _parse_labels(path, content.get("labels"))
        cases = _read_listed_cases(path, content, channel_count)
    if not cases:
        if not channel_count:
            raise InputError(f"{path}: lists no cases under training, validation or test, and has no channel_names.")
        # nnU-Net declares three channels for a colour image, and stores them in one file.
        is_2d_format = content.get("file_ending") in suffixes.IMAGES_2D
        cases = read_directory(path.parent, None, None if is_2d_format else channel_count)
    return [replace(case, label_names=label_names, ignore_value=ignore_value) for case in cases]


def _parse_labels(path: Path, labels: Any) -> tuple[dict[int, str] | None, int | None]:
    """Return the name of each foreground value, and the ignore value, from the `labels` item.

    The Decathlon and nnU-Net v1 map values to names; nnU-Net v2 maps names to values. If a name denotes a region of
    several values, the values have no names of their own.
    """
    if not isinstance(labels, dict):
        return None, None
    names = {}
    ignore_value = None
    has_regions = False
    for key, item in labels.items():
        if key.isdecimal() and isinstance(item, str):
            name = item
            values = [key]
        else:
            name = key
            values = item if isinstance(item, list) else [item]
        if not all(str(value).isdecimal() for value in values):
            raise InputError(f"{path}: the entry {key!r}: {item!r} of 'labels' must pair a name with integer values.")
        if len(values) != 1:
            has_regions = True
        elif name == _IGNORE_LABEL_NAME:
            ignore_value = int(values[0])
        elif int(values[0]) != 0:
            names[int(values[0])] = name
    if has_regions or not names:
        return None, ignore_value
    return dict(sorted(names.items())), ignore_value


def _read_listed_cases(path: Path, content: dict[str, Any], channel_count: int) -> list[Case]:
    cases = []
    for key, entries in content.items():
        if _is_case_list(key, entries):
            cases += [_parse_entry(path, entry, normalize_split(key)) for entry in entries]
    # nnU-Net v2 can list files outside imagesTr under `dataset`, by case id.
    if isinstance(content.get("dataset"), dict):
        for case_id, entry in content["dataset"].items():
            case = _parse_entry(path, {"image": entry.get("images"), "label": entry.get("label")}, "train")
            cases.append(replace(case, id=case_id))
    listed_paths = [case.images[0] for case in cases]
    cases = [_expand_channels(case, channel_count) for case in cases]
    return assign_listed_case_ids(cases, listed_paths)


def _is_case_list(key: str, entries: Any) -> bool:
    if not isinstance(entries, list):
        return False
    if not key or key.casefold() in SPLITS:
        return True
    return any(isinstance(entry, dict) and "image" in entry for entry in entries)


def _parse_entry(path: Path, entry: Any, split: str | None) -> Case:
    if isinstance(entry, str):
        entry = {"image": entry}
    if not isinstance(entry, dict):
        raise InputError(f"{path}: each case must be a path or an object with an 'image', not {entry!r}.")
    if not entry.get("image"):
        raise InputError(f"{path}: an entry has no 'image'; its keys are {', '.join(entry)}.")
    image_texts = [entry["image"]] if isinstance(entry["image"], str) else entry["image"]
    return Case(
        id="",
        images=tuple(resolve_listed_path(text, path.parent) for text in image_texts),
        label=resolve_listed_path(entry["label"], path.parent) if entry.get("label") else None,
        split=split,
        patient="" if entry.get("patient") is None else str(entry["patient"]),
    )


def _expand_channels(case: Case, channel_count: int) -> Case:
    """Locate the `channel_count` channels of a case that lists one file: in numbered files, or on its fourth axis."""
    if len(case.images) > 1 or not channel_count:
        return case
    listed_path = case.images[0]
    # nnU-Net v1 lists `case.nii.gz` for the files `case_0000.nii.gz`, `case_0001.nii.gz` and so on.
    channel_paths = create_channel_paths(
        listed_path.parent, suffixes.get_stem(listed_path), suffixes.get_suffix(listed_path), channel_count
    )
    if not listed_path.exists() and channel_paths[0].exists():
        return replace(case, images=channel_paths)
    if channel_count > 1:
        return replace(case, extra={"channels": str(channel_count)})
    return case
