"""The entry point of discovery: from the `data` argument to a list of cases."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from clms_monai.errors import InputError
from clms_monai.io.cases import Case, find_duplicate_ids, find_split_leaks, normalize_name, normalize_split
from clms_monai.io.discovery.decathlon import read_dataset_json
from clms_monai.io.discovery.directory import read_directory
from clms_monai.io.discovery.listed_paths import assign_listed_case_ids
from clms_monai.io.discovery.manifest import read_manifest
from clms_monai.io.discovery.tables import NotAManifestError
from clms_monai.io.formats import suffixes
from clms_monai.io.validation import format_truncated_list, raise_problems
from clms_monai.redaction import get_logger

logger = get_logger(__name__)

_MANIFEST_NAMES = ("manifest.csv", "manifest.xlsx", "dataset.json")
_UNSUPPORTED_SPREADSHEET_SUFFIXES = (".xls", ".ods", ".numbers")


def find_cases(
    data: str | Path,
    *,
    site: str | None = None,
    split: str | None = None,
    series: str | None = None,
    model_channel_count: int = 1,
) -> list[Case]:
    """Return the cases of `data`. No pixel data and no label is read.

    Args:
        data: a CSV, TSV, Excel or Decathlon manifest, a directory, or one scan.
        site: selects one site if the manifest has sites, and otherwise names the site.
        split: selects one split.
        series: selects DICOM series by description, number or UID.
        model_channel_count: the number of channels that the model takes. With several, volumes named `CASE_0000`,
            `CASE_0001` and so on are the channels of one case in any directory.

    Raises:
        InputError: if `data` has no such cases, duplicate ids, or a patient in several splits.
    """
    cases, problems = select_cases(data, site, split, series, model_channel_count)
    raise_problems(problems)
    return cases


def select_cases(
    data: str | Path, site: str | None, split: str | None, series: str | None, model_channel_count: int = 1
) -> tuple[list[Case], list[str]]:
    """Return the cases as `find_cases` does, and a message for each duplicate id or split leak instead of raising."""
    path = Path(data).expanduser().absolute()
    if not path.exists():
        raise InputError(f"{data}: no such file or directory.")
    cases = _read_cases(path, None if series is None else str(series), model_channel_count)
    problems = find_split_leaks(cases, path)
    if site is not None:
        cases = _select_site(cases, path, str(site))
    if split is not None:
        cases = _filter_cases(cases, path, "split", normalize_split(str(split)) or "")
    problems += find_duplicate_ids(cases, path)
    return _resolve_shared_dicom_directories(cases), problems


def _read_cases(path: Path, series: str | None, model_channel_count: int = 1) -> list[Case]:
    if path.is_dir():
        for name in _MANIFEST_NAMES:
            manifest_path = path / name
            if manifest_path.is_file():
                with suppress(NotAManifestError):  # archives store other tables under these names
                    cases = _read_cases(manifest_path, series)
                    logger.info("Read %d cases from %s.", len(cases), manifest_path)
                    return cases
        return read_directory(path, series, model_channel_count=model_channel_count)
    suffix = path.suffix.lower()
    if suffix in suffixes.MANIFESTS:
        cases = read_dataset_json(path) if suffix == ".json" else read_manifest(path)
        return [replace(case, series=case.series or series) for case in cases]
    if suffix in _UNSUPPORTED_SPREADSHEET_SUFFIXES:
        raise InputError(f"{path}: save this spreadsheet as .xlsx or CSV.")
    return assign_listed_case_ids([Case("", (path,))])


def _select_site(cases: list[Case], source: Path, site: str) -> list[Case]:
    ids_without_site = [case.id for case in cases if not case.site]
    if len(ids_without_site) == len(cases):
        return [replace(case, site=site) for case in cases]
    if ids_without_site:
        # A sheet with merged cells that is saved as CSV names each site in its first row only.
        raise InputError(
            f"{source}: cannot select site={site!r}, because the site of these cases is empty: "
            f"{format_truncated_list(ids_without_site)}. Fill the site column in every row."
        )
    return _filter_cases(cases, source, "site", site)


def _filter_cases(cases: list[Case], source: Path, column: Literal["site", "split"], value: str) -> list[Case]:
    """Return the cases whose `column` equals `value`, ignoring letter case."""
    expected = normalize_name(value.strip())
    selected_cases = [case for case in cases if normalize_name(getattr(case, column) or "") == expected]
    if not selected_cases:
        known_values = sorted({getattr(case, column) for case in cases} - {None})
        detail = f"It has: {format_truncated_list(known_values, 50)}." if known_values else f"It has no {column}s."
        raise InputError(f"{source}: no case has the {column} {value!r}. {detail}")
    if len(selected_cases) < len(cases):
        logger.info("Selected the %d of %d cases with %s=%r.", len(selected_cases), len(cases), column, value)
    return selected_cases


def _resolve_shared_dicom_directories(cases: list[Case]) -> list[Case]:
    """Set `dicom_files` where several cases name one directory, so that it is indexed once and not once a case."""
    case_counts = Counter(case.images[0] for case in cases if not case.dicom_files)
    shared_directories = [path for path, count in case_counts.items() if count > 1 and path.is_dir()]
    if not shared_directories:
        return cases

    from clms_monai.io.formats.dicom.series import index_directory, select_single_series

    series_by_directory = {directory: index_directory(directory).series for directory in shared_directories}
    resolved_cases = list(cases)
    for index, case in enumerate(cases):
        directory = case.images[0]
        if directory in series_by_directory:
            with suppress(InputError):  # reading this case raises the error again, without failing the others
                series = select_single_series(directory, series_by_directory[directory], case.series)
                resolved_cases[index] = replace(case, dicom_files=tuple(series.files))
    return resolved_cases
