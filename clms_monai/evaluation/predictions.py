"""Directories of predicted masks, from `predict` or from any other tool."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clms_monai.errors import InputError
from clms_monai.evaluation.mask_directory import MaskDirectory, compute_scan_fingerprint
from clms_monai.io import Case, read_case
from clms_monai.io.validation import format_truncated_list
from clms_monai.redaction import get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class Predictions:
    """One model's masks by case id. `record` is its `predictions.json`, which other tools do not write."""

    name: str
    directory: Path
    masks: dict[str, Path]
    record: dict[str, Any]


def open_predictions(
    directories: Sequence[Path], names: Sequence[str] | None, cases: Sequence[Case]
) -> list[Predictions]:
    """Find the mask of every case in every directory. An edited mask takes precedence over the prediction.

    Raises:
        InputError: if a mask is missing or ambiguous, or if a mask or probability map belongs to another scan.
    """
    if not directories:
        raise InputError("predictions: expected at least one directory of masks.")
    names = names or _create_short_names(directories)
    if len(set(names)) != len(directories) or len(names) != len(directories):
        raise InputError(
            f"names: expected {len(directories)} different names, one per directory, "
            f"got {format_truncated_list(names)}."
        )
    mask_directories = [MaskDirectory(directory) for directory in directories]
    models = [
        Predictions(name, directory.path, _find_masks(directory, cases), directory.record)
        for name, directory in zip(names, mask_directories, strict=True)
    ]
    fingerprints = [
        (case.id, compute_scan_fingerprint(read_case(case)))
        for case in cases
        if any(directory.has_scan_fingerprint(case.id) for directory in mask_directories)
    ]
    for directory in mask_directories:
        directory.validate_scans(fingerprints)
        _validate_probabilities(directory, cases)
    return models


def get_recorded_value(models: Sequence[Predictions], key: str) -> Any:
    """Return the value of `key` on which all records that have it agree, or None if no record has it."""
    values = {model.name: model.record[key] for model in models if model.record.get(key)}
    first_value = next(iter(values.values()), None)
    if any(value != first_value for value in values.values()):
        listing = format_truncated_list(f"{name} has {value}" for name, value in values.items())
        raise InputError(f"The predictions disagree about {key}: {listing}. Set {key} explicitly.")
    return first_value


def _create_short_names(directories: Sequence[Path]) -> list[str]:
    """Return the shortest distinct path suffixes, without a common last part as in `a/masks` and `b/masks`."""
    paths = [Path(os.path.abspath(directory)).parts for directory in directories]
    if len(set(paths)) < len(paths):
        return [f"{parts[-1]} ({index})" for index, parts in enumerate(paths, start=1)]
    while len(paths) > 1 and len({parts[-1] for parts in paths}) == 1 and min(map(len, paths)) > 1:
        paths = [parts[:-1] for parts in paths]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(paths):
        depth += 1
    return ["/".join(parts[-depth:]) for parts in paths]


def _find_masks(directory: MaskDirectory, cases: Sequence[Case]) -> dict[str, Path]:
    if not directory.path.is_dir():
        raise InputError(f"{directory.path}: no such directory of predictions.")
    missing_ids = [case.id for case in cases if not directory.find_files(case.id)]
    if missing_ids:
        raise InputError(
            f"{directory.path}: has no prediction for {len(missing_ids)} of {len(cases)} cases: "
            f"{format_truncated_list(missing_ids)}. Each mask is named after its case. "
            "To score a subset, select it with site or split."
        )
    masks = {}
    edited_names = []
    unverified_count = 0
    for case in cases:
        edited_path = directory.find_edited_file(case.id)
        masks[case.id] = edited_path or directory.find_files(case.id)[0]
        if edited_path and directory.entries:
            edited_names.append(edited_path.name)
        elif directory.entries and directory.find_unverified_file(case.id):
            unverified_count += 1
    if edited_names:
        logger.info(
            "%s: scoring %d masks that were edited after prediction: %s.",
            directory.path,
            len(edited_names),
            format_truncated_list(edited_names),
        )
    if unverified_count:
        logger.info(
            "%s: %d masks have no recorded content hash. They are scored as they are, with any edits.",
            directory.path,
            unverified_count,
        )
    return masks


def _validate_probabilities(directory: MaskDirectory, cases: Sequence[Case]) -> None:
    stale_ids = [case.id for case in cases if directory.has_stale_probabilities(case.id)]
    if stale_ids:
        raise InputError(
            f"{directory.path}: the probabilities of {format_truncated_list(stale_ids)} were not predicted together "
            "with their masks. Run predict again with probabilities=true, or delete those probability files."
        )
