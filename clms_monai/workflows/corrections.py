"""Matching a directory of corrected masks to the cases of an adaptation."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from clms_monai.bundle.site_router import SiteRouter
from clms_monai.errors import InputError
from clms_monai.evaluation.mask_directory import (
    MaskDirectory,
    compute_scan_fingerprint,
    list_mask_files,
)
from clms_monai.io import Case, find_cases, read_case
from clms_monai.io.masks import PROBABILITIES_DIRECTORY_NAME
from clms_monai.io.validation import format_truncated_list
from clms_monai.redaction import get_logger
from clms_monai.workflows.cohort import Cohort
from clms_monai.workflows.reproduction import is_model_prediction

logger = get_logger(__name__)


def apply_corrections(path: Path, cohort: Cohort, cases: Sequence[Case], router: SiteRouter | None) -> list[Case]:
    """Return `cases`, each with its corrected mask as its label, or with no label.

    A mask is an unmodified prediction if it has the content hash that `predict` recorded in `path`, or if the model
    predicts it again. Every other mask is a correction.

    Args:
        path: the directory of masks, each named after its case.
        cohort: the data from which `cases` were selected.
        cases: the cases of the adaptation.
        router: the model's states. With None, no mask is compared with the model's prediction.

    Raises:
        InputError: if there is no correction, or if one is ambiguous, was drawn on another scan, or cannot be used.
    """
    if not path.is_dir():
        raise InputError(f"{path}: no such directory of corrections.")
    directory = MaskDirectory(path)
    _validate_unmatched_files(directory, cohort)
    _validate_excluded_cases(directory, cohort, {case.id for case in cases}, router)
    corrections = _find_corrections(directory, cases, router)
    unmodified_ids = [case.id for case in cases if case.id not in corrections and directory.find_files(case.id)]
    if not corrections and unmodified_ids:
        raise InputError(f"{path}: holds no correction. Its {len(unmodified_ids)} masks are unmodified predictions.")
    if not corrections:
        raise InputError(f"{path}: holds no mask named after a case, such as {cases[0].id}.")
    logger.info("Using %d corrections: %s.", len(corrections), ", ".join(file.name for file in corrections.values()))
    if unmodified_ids:
        logger.info(
            "%d masks are unmodified predictions, and are not used as labels: %s.",
            len(unmodified_ids),
            format_truncated_list(unmodified_ids),
        )
    # A correction uses the model's class values, so the data set's description of its own labels does not apply.
    return [replace(case, label=corrections.get(case.id), label_names=None, ignore_value=None) for case in cases]


def _find_corrections(directory: MaskDirectory, cases: Sequence[Case], router: SiteRouter | None) -> dict[str, Path]:
    """Return the masks that are not shown to be unmodified predictions, by case id."""
    corrections = {}
    fingerprints = []
    for case in cases:
        mask_path = directory.find_unverified_file(case.id)
        if mask_path is None:
            continue
        image = read_case(case)
        fingerprints.append((case.id, compute_scan_fingerprint(image)))
        state_name = directory.get_state_name(case.id)
        if router is None or not is_model_prediction(mask_path, case, image, router, state_name):
            corrections[case.id] = mask_path
    directory.validate_scans(fingerprints)
    return corrections


def _validate_excluded_cases(
    directory: MaskDirectory, cohort: Cohort, used_ids: Collection[str], router: SiteRouter | None
) -> None:
    """Reject corrections of held-out cases: training on them would invalidate their scores."""
    edited_cases = [case for case in cohort.cases if case.id not in used_ids and directory.find_edited_file(case.id)]
    corrections = _find_corrections(directory, edited_cases, router)
    descriptions = [f"{case.id} (split {case.split or 'empty'})" for case in edited_cases if case.id in corrections]
    if descriptions:
        raise InputError(
            f"{directory.path}: holds corrections of cases outside the train split, which adaptation does not use: "
            f"{format_truncated_list(descriptions)}. Set their split to train, or move their masks elsewhere."
        )


def _validate_unmatched_files(directory: MaskDirectory, cohort: Cohort) -> None:
    """Reject masks that belong to no case, except unmodified predictions and masks of other sites."""
    unmatched = set(directory.files)
    for case in cohort.cases:
        unmatched.difference_update(directory.find_files(case.id))
    for case_id in directory.entries.keys() - {case.id for case in cohort.cases}:
        unmatched -= set(directory.find_files(case_id)) - {directory.find_edited_file(case_id)}
    if unmatched and cohort.site:
        all_cases = find_cases(cohort.data, series=cohort.series, model_channel_count=cohort.model_channel_count)
        other_files = unmatched & {file for case in all_cases for file in directory.find_files(case.id)}
        unmatched -= other_files
        if other_files:
            names = format_truncated_list(sorted(file.name for file in other_files))
            logger.info("Leaving out %d masks of sites other than %s: %s.", len(other_files), cohort.site, names)
    for subdirectory in directory.path.glob("[!.]*/"):
        if subdirectory.name != PROBABILITIES_DIRECTORY_NAME:
            unmatched.update(list_mask_files(subdirectory))
    if unmatched:
        names = format_truncated_list(sorted(str(file.relative_to(directory.path)) for file in unmatched))
        raise InputError(
            f"{directory.path}: these masks match no case of {cohort.data}: {names}. Put each directly in this "
            f"directory, named after its case (such as {cohort.cases[0].id}), or move it elsewhere."
        )
