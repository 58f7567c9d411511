"""Cases from the DICOM files of a PACS export."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from clms_monai.errors import InputError
from clms_monai.io.cases import Case, CaseCandidate
from clms_monai.io.discovery.layout import parse_directory
from clms_monai.io.formats import suffixes
from clms_monai.io.formats.dicom.series import Series, SeriesIndex, SeriesType, filter_series, format_series_list
from clms_monai.io.redaction import create_hashed_id
from clms_monai.io.writing import hash_text
from clms_monai.redaction import contains_phi


def find_pacs_cases(root: Path, index: SeriesIndex, selector: str | None, skipped: Counter[str]) -> list[CaseCandidate]:
    """Return one case for each selected series, or for each file of a 2D series.

    Args:
        root: the directory of the export.
        index: the DICOM files below `root`.
        selector: selects series by description, number or UID.
        skipped: receives the number of files and series that become no case, by description.
    """
    skipped.update(index.skipped)
    if not index.series:
        return []
    selected_series = filter_series(root, index.series, selector)
    if (selector or "").casefold() not in ("all", "*"):
        _validate_unambiguous_selection(root, selected_series, selector)
    _count_unselected(index, selected_series, skipped)

    candidates = []
    for series in selected_series:
        labels = index.segmentations.get(series.uid, [])
        is_one_scan = series.type != SeriesType.IMAGE_2D or len(series.files) == 1
        if is_one_scan and len(labels) == 1:
            candidates.append(_create_candidate(root, series, series.files, labels[0]))
            continue
        skipped["DICOM SEG files that do not pair one-to-one with a scan (pair them in a manifest)"] += len(labels)
        if is_one_scan:
            candidates.append(_create_candidate(root, series, series.files, None))
        else:
            candidates += [_create_candidate(root, series, [file], None) for file in series.files]
    return candidates


def _validate_unambiguous_selection(root: Path, selected_series: Sequence[Series], selector: str | None) -> None:
    """Raise `InputError` if a study has different sequences, such as T2 and ADC, which are not separate cases.

    Repeats of one sequence are separate cases if they are in separate directories or `selector` matches them.
    """
    series_by_study = defaultdict(list)
    series_by_directory = defaultdict(list)
    for series in selected_series:
        if series.type != SeriesType.IMAGE_2D:
            series_by_study[series.patient_id, series.study_uid or series.directory].append(series)
            series_by_directory[series.patient_id, series.directory].append(series)

    ambiguous_series = []
    for group in series_by_study.values():
        if len({series.description.casefold() for series in group}) > 1:
            ambiguous_series += group
    if selector is None:
        for group in series_by_directory.values():
            if len(group) > 1:
                ambiguous_series += group
    if ambiguous_series:
        qualifier = f" that match {selector!r}" if selector else ""
        raise InputError(
            f"{root}: a patient has several series{qualifier}. Set the option 'series' to a description, number or "
            "UID, or to 'all' to make each series a case. There are:"
            + format_series_list(list(dict.fromkeys(ambiguous_series)))
        )


def _count_unselected(index: SeriesIndex, selected_series: Sequence[Series], skipped: Counter[str]) -> None:
    for series in set(index.series) - set(selected_series):
        prefix = "" if series.type == SeriesType.VOLUME else f"{series.type} "
        skipped[f"{prefix}series {series.description!r}"] += 1
    all_patients = {series.patient_id for series in index.series}
    selected_patients = {series.patient_id for series in selected_series}
    skipped["patients with no such series"] += len(all_patients - selected_patients)
    for uid in index.segmentations.keys() - {series.uid for series in selected_series}:
        skipped["DICOM SEG files of other series"] += len(index.segmentations[uid])


def _create_candidate(root: Path, series: Series, files: Sequence[Path], label: Path | None) -> CaseCandidate:
    """Return the case for `files`, which are all files of `series` or one of them. Its ids derive from its path."""
    is_single_file = len(files) == 1
    directory = files[0].parent if is_single_file else series.directory
    path = files[0] if is_single_file else directory
    relative_path = path.relative_to(root)
    parsed_directory = parse_directory(directory.relative_to(root))
    patient_text = series.patient_id or series.study_uid or str(relative_path)
    case = Case(
        id="",
        images=(path,),
        label=label,
        split=parsed_directory.split,
        patient=f"patient-{hash_text(patient_text)}",
        series=None if is_single_file else series.uid or None,
        dicom_files=tuple(files),
    )

    directory_name = "_".join(parsed_directory.parts)
    if is_single_file:
        short_id = directory_name or suffixes.get_stem(path)
        detailed_id = "_".join([*parsed_directory.parts, suffixes.get_stem(path)])
    else:
        short_id = directory_name or root.resolve().name
        detailed_id = f"{short_id}_{series.number}"
    unique_text = f"{series.patient_id}{series.uid}{relative_path}"
    if contains_phi(detailed_id, series.phi_tokens):
        return CaseCandidate(case, [create_hashed_id(unique_text)])
    return CaseCandidate(case, [short_id, detailed_id, f"{short_id}_{hash_text(unique_text)}"])
