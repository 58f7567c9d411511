"""The tables of `clms check`: one row for each case, and one for each site."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from monai.data import MetaTensor

from clms_monai.io.cases import Case
from clms_monai.io.geometry import Grid
from clms_monai.io.label_maps import IGNORE_LABEL
from clms_monai.io.validation import format_shape, format_truncated_list


@dataclass
class CaseSummary:
    """The properties of a case's scan and label. A property is None if it is unknown or its file is unreadable."""

    case: Case
    problems: list[str]
    channel_count: int | None = None
    shape: tuple[int, ...] | None = None
    spacing_mm: tuple[float, ...] | None = None
    intensity_range: tuple[float, float] | None = None
    label_values: list[int] | None = None

    @property
    def has_foreground(self) -> bool:
        """Whether the label has a voxel of any foreground class."""
        return any(value not in (0, IGNORE_LABEL) for value in self.label_values or [])


def summarise_case(case: Case, image: MetaTensor | None, label: MetaTensor | None, problems: list[str]) -> CaseSummary:
    """Return the summary of `case`, given its `image` (C, *spatial) and its uint8 `label` (1, *spatial)."""
    summary = CaseSummary(case, problems)
    if image is not None:
        grid = Grid.from_image(image)
        summary.channel_count = len(image)
        summary.shape = tuple(grid.shape)
        summary.intensity_range = (float(image.min()), float(image.max()))
        if grid.spacing_known:
            summary.spacing_mm = tuple(grid.spacing[: len(grid.shape)].round(3))
    if label is not None:
        voxel_counts = label.as_tensor().flatten().bincount()
        summary.label_values = voxel_counts.nonzero().flatten().tolist()
    return summary


def create_scan_table(summaries: Sequence[CaseSummary]) -> pd.DataFrame:
    """Return the table of `scans.csv`. A property that no case has gets no column."""
    rows = []
    for summary in summaries:
        case = summary.case
        row: dict[str, Any] = {"case": case.id, "site": case.site, "split": case.split, "patient": case.patient}
        if summary.shape and summary.intensity_range:
            row["channels"] = summary.channel_count
            row["shape"] = format_shape(summary.shape)
            row["lowest"], row["highest"] = summary.intensity_range
        if summary.spacing_mm:
            row["spacing_mm"] = format_shape(summary.spacing_mm)
        if summary.label_values:
            row["label_values"] = _format_label_values(summary.label_values, max_count=256)
        row["problem"] = " ".join(summary.problems)
        rows.append(row)
    return pd.DataFrame(rows)


def create_site_table(summaries: Sequence[CaseSummary]) -> pd.DataFrame:
    """Return the table of `sites.csv`."""
    has_sites = any(summary.case.site for summary in summaries)
    default_site = "(empty)" if has_sites else "all"
    summaries_by_site = defaultdict(list)
    for summary in summaries:
        summaries_by_site[summary.case.site or default_site].append(summary)
    return pd.DataFrame(_create_site_row(site, group) for site, group in summaries_by_site.items())


def _create_site_row(site: str, summaries: Sequence[CaseSummary]) -> dict[str, Any]:
    channel_counts = {summary.channel_count for summary in summaries if summary.channel_count}
    intensities = [bound for summary in summaries for bound in summary.intensity_range or ()]
    label_values = {value for summary in summaries for value in summary.label_values or ()}
    return {
        "site": site,
        "cases": len(summaries),
        "patients": len({summary.case.patient for summary in summaries}),
        "splits": _format_split_counts(summaries),
        "channels": format_truncated_list(sorted(channel_counts)),
        "shape": _format_axis_ranges(summary.shape for summary in summaries if summary.shape),
        "spacing_mm": _format_axis_ranges(summary.spacing_mm or () for summary in summaries) or "unknown",
        "intensities": f"{min(intensities):.5g} to {max(intensities):.5g}" if intensities else "",
        "labels": sum(summary.label_values is not None for summary in summaries),
        "label_values": _format_label_values(label_values, max_count=10) or "none",
        "problems": sum(bool(summary.problems) for summary in summaries),
    }


def _format_split_counts(summaries: Sequence[CaseSummary]) -> str:
    split_counts = Counter(summary.case.split for summary in summaries)
    if not any(split_counts):
        return "none"
    return format_truncated_list(f"{count} {split or 'without'}" for split, count in split_counts.items())


def _format_label_values(values: Iterable[int], max_count: int) -> str:
    return format_truncated_list(("ignore" if value == IGNORE_LABEL else value for value in sorted(values)), max_count)


def _format_axis_ranges(shapes: Iterable[Sequence[float]]) -> str:
    """Return the range of `shapes` on each axis, in the form `256 x 256 x 15-47`."""
    sizes_by_axis = defaultdict(list)
    for shape in shapes:
        for axis, size in enumerate(shape):
            sizes_by_axis[axis].append(size)
    ranges = []
    for sizes in sizes_by_axis.values():
        if min(sizes) == max(sizes):
            ranges.append(f"{min(sizes):g}")
        else:
            ranges.append(f"{min(sizes):g}-{max(sizes):g}")
    return " x ".join(ranges)
