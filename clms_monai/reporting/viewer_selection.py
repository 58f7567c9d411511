"""The slice viewers of the cases that most need review, within the size limit of a prediction report."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from monai.data import MetaTensor

from clms_monai import __version__
from clms_monai.reporting.mask_views import build_mask_views
from clms_monai.reporting.pages import render_template
from clms_monai.reporting.prediction_tables import CaseSummary, ReviewRank
from clms_monai.runtime.hashing import compute_fingerprint

MAX_TOTAL_BYTES = 26_000_000  # leaves 4 MB of a 30 MB page for its table
MAX_VIEWER_COUNT = 100
_MIN_BYTES_PER_CASE = 2_000_000
_MAX_BYTES_PER_CASE = 8_000_000
_IMAGE_FRACTION = 0.95  # of a viewer's bytes; the rest is markup
# Users' text is escaped, so it cannot contain these comments.
_VIEWER_PATTERN = re.compile(r"<!-- viewer (\w+) (\d+) -->.*?<!-- /viewer -->", re.DOTALL)


@dataclass(frozen=True)
class _Viewer:
    key: str
    rank: ReviewRank
    byte_limit: int
    html: str


class ViewerSelection:
    """Receives cases in any order, and renders only those that rank among the first so far.

    The previous report serves as the cache, so no other file holds images, and a case of an earlier run keeps its
    viewer although its scan is not part of this run.

    Args:
        case_count: the number of cases in the report, which determines the size limit of each viewer.
    """

    def __init__(self, case_count: int) -> None:
        self._byte_limit = min(max(MAX_TOTAL_BYTES // max(case_count, 1), _MIN_BYTES_PER_CASE), _MAX_BYTES_PER_CASE)
        self._viewers: dict[str, _Viewer] = {}

    def load_page(self, path: Path, cases: Iterable[CaseSummary]) -> None:
        """Reuse the viewers of the report `path` that show the current scan and mask of one of `cases`."""
        cases_by_key = {_compute_key(case): case for case in cases}
        for match in _VIEWER_PATTERN.finditer(path.read_text(encoding="utf-8", errors="replace")):
            if case := cases_by_key.get(match[1]):
                self._viewers[case.case_id] = _Viewer(match[1], case.review_rank, int(match[2]), match[0])

    def add_case(self, case: CaseSummary, scan: MetaTensor, get_labels: Callable[[], np.ndarray]) -> None:
        """Render `scan` (C, *spatial) with the class indices (*spatial) of `get_labels`, unless that is unnecessary."""
        key = _compute_key(case)
        previous = self._viewers.pop(case.case_id, None)
        if previous and (previous.key, previous.byte_limit) == (key, self._byte_limit):
            html = previous.html
        else:
            preceding = [viewer for viewer in self._viewers.values() if viewer.rank < case.review_rank]
            if not self._has_capacity(len(preceding), sum(len(viewer.html) for viewer in preceding), 0):
                return
            views = build_mask_views(scan, get_labels(), int(self._byte_limit * _IMAGE_FRACTION))
            body = render_template("mask_viewer.html", views=views)
            html = f"<!-- viewer {key} {self._byte_limit} -->{body}<!-- /viewer -->"
        self._viewers[case.case_id] = _Viewer(key, case.review_rank, self._byte_limit, html)
        self._evict_viewers()

    def merge(self, selections: Iterable[ViewerSelection], cases: Sequence[CaseSummary]) -> dict[str, str]:
        """Combine the `selections` of all processes, and return the HTML of each remaining viewer by case id."""
        keys = {case.case_id: _compute_key(case) for case in cases}
        ranks = {case.case_id: case.review_rank for case in cases}
        candidates = [item for selection in selections for item in selection._viewers.items()]
        # Each process has loaded the previous page. A viewer that was rendered in this run supersedes that one.
        candidates.sort(key=lambda item: item[1].byte_limit == self._byte_limit)
        self._viewers = {
            case_id: _Viewer(viewer.key, ranks[case_id], viewer.byte_limit, viewer.html)
            for case_id, viewer in candidates
            if viewer.key == keys.get(case_id)
        }
        self._evict_viewers()
        return {case_id: viewer.html for case_id, viewer in self._viewers.items()}

    def _has_capacity(self, viewer_count: int, byte_count: int, added_bytes: int) -> bool:
        return viewer_count < MAX_VIEWER_COUNT and byte_count + max(added_bytes, self._byte_limit) <= MAX_TOTAL_BYTES

    def _evict_viewers(self) -> None:
        retained: dict[str, _Viewer] = {}
        byte_count = 0
        for case_id, viewer in sorted(self._viewers.items(), key=lambda item: item[1].rank):
            if not self._has_capacity(len(retained), byte_count, len(viewer.html)):
                break
            retained[case_id] = viewer
            byte_count += len(viewer.html)
        self._viewers = retained


def _compute_key(case: CaseSummary) -> str:
    return compute_fingerprint([__version__, case.case_id, case.fingerprint])
