"""The HTML report of a prediction directory. It states only what is known without labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from clms_monai.evaluation.columns import format_count
from clms_monai.io.validation import format_truncated_list
from clms_monai.reporting import drawing
from clms_monai.reporting.pages import write_page
from clms_monai.reporting.prediction_tables import CaseSummary, build_case_table, build_size_table, format_size
from clms_monai.reporting.summary import Finding

REPORT_SIGNATURE = '<meta name="generator" content="clms predict">'
_FIRST_CASE_COUNT = 3


def write_prediction_report(
    path: Path,
    cases: Sequence[CaseSummary],
    viewers: Mapping[str, str],
    *,
    class_names: Sequence[str],
    site_names: Sequence[str],
    failed_ids: Sequence[str] = (),
) -> None:
    """Write the report to `path`.

    Args:
        path: the HTML file.
        cases: every case that has a mask, in any order.
        viewers: the HTML of the slice viewers by case id, from `ViewerSelection.merge`.
        class_names: the foreground classes.
        site_names: the site on which the model was trained, then those to which it was adapted.
        failed_ids: the cases that have no mask because of an error.
    """
    cases = sorted(cases, key=lambda case: case.review_rank)
    ranked_viewers = [
        {"rank": rank, "case": case, "html": viewers[case.case_id], "legend": _create_legend(case, class_names)}
        for rank, case in enumerate(cases, start=1)
        if case.case_id in viewers
    ]
    write_page(
        path,
        "prediction.html",
        signature=REPORT_SIGNATURE,
        class_names=class_names,
        scope=_format_scope(len(cases), site_names),
        findings=create_prediction_findings(cases, failed_ids),
        is_rated=any(case.quality is not None for case in cases),
        has_corrections=any(case.is_corrected for case in cases),
        has_plus=any(case.plus_probability is not None for case in cases),
        case_table=build_case_table(cases, class_names),
        size_table=build_size_table(cases, class_names),
        viewers=ranked_viewers,
    )


def create_prediction_findings(cases: Sequence[CaseSummary], failed_ids: Sequence[str]) -> list[Finding]:
    """Return the summary of `cases`, which are in the order of review, and then the warnings."""
    detail = "No label was used, so nothing here measures accuracy. Look at a mask before you use its measurements."
    rated_ids = [case.case_id for case in cases if case.quality is not None and not case.is_corrected]
    if len(rated_ids) > 1:
        first_ids = rated_ids[: min(_FIRST_CASE_COUNT, len(rated_ids) // 2)]
        detail += f" Begin with {', '.join(first_ids)}, where the model is least certain."
    if corrected_count := sum(case.is_corrected for case in cases):
        detail += f" {format_count(corrected_count, 'mask')} had been corrected; this page shows the corrections."
    masks_are = "its mask is" if len(cases) == 1 else "their masks are"
    headline = f"The model segmented {format_count(len(cases), 'case')}. Whether {masks_are} right is not known."
    findings = [Finding("plain", headline, detail)]

    empty_ids = [case.case_id for case in cases if case.is_empty and not case.is_corrected]
    unmeasured_ids = [case.case_id for case in cases if not case.sizes]
    for case_ids, statement, advice in (
        (failed_ids, "{} failed, without a mask", "The command's error message gives the cause."),
        (empty_ids, "The model found nothing in {}", "Either the structure is absent, or the model missed it."),
        (unmeasured_ids, "There are no measurements of {}", "Run predict on these scans again, with this output."),
    ):
        if case_ids:
            subject = statement.format(format_count(len(case_ids), "case"))
            findings.append(Finding("warning", f"{subject}: {format_truncated_list(case_ids)}. {advice}"))
    return findings


def _format_scope(case_count: int, site_names: Sequence[str]) -> str:
    source_name, *adapted_names = site_names
    adaptation = f"adapted to {', '.join(adapted_names)}" if adapted_names else "not adapted to any other site"
    return f"{format_count(case_count, 'case')} · model from the site {source_name}, {adaptation}"


def _create_legend(case: CaseSummary, class_names: Sequence[str]) -> dict[str, str]:
    """Return the colour of each class of the mask, by its name and size."""
    return {
        f"{name} {format_size(size, case.unit)} {case.unit}": drawing.get_overlay_colour(index)
        for index, (name, size) in enumerate(zip(class_names, case.sizes, strict=True), start=1)
        if size
    }
