"""The input of the label-free report of `adapt`. Matplotlib and Jinja are imported only when it is rendered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class AdaptationExample:
    """One slice of a case, in display orientation.

    Attributes:
        scan: of shape (H, W) or (H, W, 3), with values in [0, 1].
        canonical: the translator's output for `scan`, of the same shape.
        before: the class indices (H, W) that the model predicts before adaptation.
        after: the class indices (H, W) after adaptation.
        spacing: the (row, column) pixel size. Default: square pixels.
    """

    case: str
    quality: float | None = None
    scan: np.ndarray
    canonical: np.ndarray | None = None
    before: np.ndarray
    after: np.ndarray
    spacing: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class AdaptationRecord:
    """The results of one run of `adapt`.

    Attributes:
        selection_reason: a sentence that states which candidate was selected, and why.
        losses: rows with `step`, `stage` and named loss terms.
        candidates: rows with `step`, `name`, `score` and the score's named components.
        selected_name: the name of the selected candidate.
        review: rows with `case` and `quality`, by increasing quality.
        classes: the names of the masks' values 1, 2, 3…, for the legend.
    """

    site: str | None
    method: str
    selection_reason: str
    losses: Sequence[Mapping[str, Any]] = ()
    candidates: Sequence[Mapping[str, Any]] = ()
    selected_name: str | None = None
    review: Sequence[Mapping[str, Any]] = ()
    examples: Sequence[AdaptationExample] = ()
    classes: Sequence[str] = ()


def write_adaptation_report(path: str | Path, record: AdaptationRecord) -> None:
    """Write one self-contained HTML page. It contains scans and case ids, so it must not be in a model directory."""
    from clms_monai.reporting.adaptation_report import write_report

    write_report(Path(path), record)


def write_comparison_figure(
    path: str | Path,
    *,
    scan: np.ndarray,
    canonical: np.ndarray | None,
    before: np.ndarray,
    after: np.ndarray,
    label: np.ndarray | None = None,
    spacing: tuple[float, float] | None = None,
    title: str | None = None,
    scan_title: str = "Scan",
    canonical_title: str = "Canonical image",
    before_title: str = "Before adaptation",
    after_title: str = "After adaptation",
) -> None:
    """Write a PNG of one slice: the scan, the canonical image if there is one, and both masks.

    The arrays are as in `AdaptationExample`. With a `label` (H, W), the masks show their agreement with it.
    """
    from clms_monai.reporting.adaptation_report import write_comparison

    example = AdaptationExample(case="", scan=scan, canonical=canonical, before=before, after=after, spacing=spacing)
    write_comparison(Path(path), example, label, title, (scan_title, canonical_title, before_title, after_title))
