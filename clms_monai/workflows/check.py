"""`clms check`: read every scan and label, and report all problems at once."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from clms_monai.errors import InputError
from clms_monai.io.cases import Case
from clms_monai.io.discovery.manifest import create_manifest_table
from clms_monai.io.discovery.search import select_cases
from clms_monai.io.discovery.splitting import assign_splits
from clms_monai.io.images import read_case
from clms_monai.io.label_maps import parse_label_map
from clms_monai.io.labels import read_case_label
from clms_monai.io.validation import collect_problems, format_truncated_list, raise_problems
from clms_monai.io.writing import format_csv, write_csv
from clms_monai.redaction import get_logger
from clms_monai.reporting.case_tables import CaseSummary, create_scan_table, create_site_table, summarise_case
from clms_monai.reporting.contact_sheet import ContactSheetWriter
from clms_monai.workflows.output_guard import stage_files, validate_output_directory, validate_output_file

logger = get_logger(__name__)

_SITE_TABLE_NAME = "sites.csv"
_SCAN_TABLE_NAME = "scans.csv"


def check(
    data: str | Path,
    *,
    output: str | Path | None = None,
    site: str | None = None,
    split: str | None = None,
    series: str | None = None,
    classes: int | list[str] | None = None,
    label_map: Mapping | str | None = None,
    manifest: str | Path | None = None,
    test_fraction: float = 0.2,
    seed: int = 0,
) -> pd.DataFrame:
    """Read all of `data`, and print a table with a column for each site.

    Args:
        data: a manifest, a directory or one scan.
        output: a directory for `sites.csv`, `scans.csv` and the contact sheets.
        site: selects one site, or names it.
        split: selects one split.
        series: selects DICOM series by description, number or UID.
        classes: the names of the foreground classes, or their count. Other label values are problems.
        label_map: assigns label values to classes first, as in `1:1,2:1`.
        manifest: a CSV file to write the readable cases to. Labelled cases without a split get one, by patient.
        test_fraction: the fraction of each site's labelled patients that `manifest` assigns to `test`.
        seed: determines which patients those are.

    Returns:
        The table of `scans.csv`, with a row for each case.

    Raises:
        InputError: with every problem found. The output files are written first.
    """
    if not 0 <= test_fraction < 1:
        raise InputError(f"test_fraction must be at least 0 and below 1, not {test_fraction}.")
    output_directory = None if output is None else Path(output).expanduser()
    manifest_path = None if manifest is None else Path(manifest).expanduser()
    _validate_outputs(output_directory, manifest_path)
    parsed_label_map = parse_label_map(label_map)
    cases, problems = select_cases(data, site, split, series)

    with ExitStack() as stack:
        staging_directory = None
        sheet_writer = None
        if output_directory is not None:
            staging_directory = stack.enter_context(stage_files(output_directory, owner="check"))
            sheet_writer = ContactSheetWriter(staging_directory, len(cases))
        progress = tqdm(cases, desc="Reading", unit="scan", leave=False, disable=None)
        summaries = [_read_and_summarise(case, classes, parsed_label_map, sheet_writer) for case in progress]
        problems += [problem for summary in summaries for problem in summary.problems]

        manifest_table = None
        if manifest_path is not None:
            try:
                summaries, manifest_table = _prepare_manifest(manifest_path, summaries, test_fraction, seed)
            except InputError as error:
                problems.append(str(error))

        site_table = create_site_table(summaries)
        scan_table = create_scan_table(summaries)
        if staging_directory is not None:
            write_csv(staging_directory / _SITE_TABLE_NAME, site_table)
            write_csv(staging_directory / _SCAN_TABLE_NAME, scan_table)

    _print_site_table(site_table)
    _log_findings(summaries)
    if output_directory is not None:
        logger.info("Wrote the tables and contact sheets to %s.", output_directory)
    if manifest_path is not None and manifest_table is not None:
        write_csv(manifest_path, manifest_table)
        logger.info("Wrote %d of %d cases to %s.", len(manifest_table), len(cases), manifest_path)
    raise_problems(problems)
    print(f"No problems in {len(cases)} {'case' if len(cases) == 1 else 'cases'}.")
    return scan_table


def _validate_outputs(output_directory: Path | None, manifest_path: Path | None) -> None:
    if output_directory is not None:
        validate_output_directory(output_directory)
    if manifest_path is None:
        return
    if manifest_path.suffix.lower() != ".csv":
        raise InputError(f"manifest must be the path of a .csv file to write, not {manifest_path}.")
    validate_output_file(manifest_path)
    is_in_output = output_directory is not None and manifest_path.parent.resolve() == output_directory.resolve()
    if is_in_output and manifest_path.name.lower() in (_SITE_TABLE_NAME, _SCAN_TABLE_NAME):
        raise InputError(f"{manifest_path}: is also the path of a table in output. Choose another name for manifest.")


def _read_and_summarise(
    case: Case, classes: int | Sequence[str] | None, label_map: Mapping, sheet_writer: ContactSheetWriter | None
) -> CaseSummary:
    problems: list[str] = []
    image = None
    label = None
    with collect_problems(problems, case.id):
        image = read_case(case)
    if case.label:
        with collect_problems(problems, case.id):
            label = read_case_label(case, like=image, classes=classes, label_map=label_map)
    if sheet_writer is not None:
        sheet_writer.add_case(case.id, image, label)
    return summarise_case(case, image, label, problems)


def _prepare_manifest(
    path: Path, summaries: Sequence[CaseSummary], test_fraction: float, seed: int
) -> tuple[list[CaseSummary], pd.DataFrame]:
    """Return `summaries` with their assigned splits, and the manifest of the readable cases.

    Raises:
        InputError: if no case is readable, or `path` exists with other content.
    """
    readable_indices = [index for index, summary in enumerate(summaries) if not summary.problems]
    if not readable_indices:
        raise InputError(f"{path}: was not written, because no case is readable.")
    cases = assign_splits([summaries[index].case for index in readable_indices], test_fraction, seed)
    table = create_manifest_table(cases, path.parent)
    validate_output_file(path, format_csv(table).encode())
    split_summaries = list(summaries)
    for index, case in zip(readable_indices, cases, strict=True):
        split_summaries[index] = replace(summaries[index], case=case)
    return split_summaries, table


def _print_site_table(site_table: pd.DataFrame) -> None:
    """Print one column for each site. Characters that the terminal's encoding lacks are escaped."""
    text = site_table.set_index("site").T.rename_axis(columns=None).to_string()
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, errors="backslashreplace").decode(encoding))


def _log_findings(summaries: Sequence[CaseSummary]) -> None:
    """Log properties of the data that are valid but often unintended."""
    labelled = [summary for summary in summaries if summary.label_values is not None]
    empty_ids = [summary.case.id for summary in labelled if not summary.has_foreground]
    if empty_ids:
        logger.warning("These labels are empty: %s.", format_truncated_list(empty_ids))
    unlabelled_ids = [summary.case.id for summary in summaries if not summary.case.label]
    if unlabelled_ids and labelled:
        logger.warning("These cases have no label: %s.", format_truncated_list(unlabelled_ids))
    if len({len(summary.shape) for summary in summaries if summary.shape}) > 1:
        logger.warning("The data mixes volumes and 2D images.")
