import random

import pytest

from clms_monai.reporting import viewer_selection
from clms_monai.reporting.viewer_selection import ViewerSelection
from tests.reporting.factories import create_noise_case, create_summary, write_report

SCAN, LABELS = create_noise_case((8, 8))
CASES = [create_summary(f"case{index}", quality=index / 10) for index in range(10)]


def select_viewers(cases):
    selection = ViewerSelection(len(CASES))
    for case in cases:
        selection.add_case(case, SCAN, lambda: LABELS)
    return selection


def fail_to_render():
    pytest.fail("The case was rendered.")


@pytest.fixture(autouse=True)
def _limit_viewer_count(monkeypatch):
    monkeypatch.setattr(viewer_selection, "MAX_VIEWER_COUNT", 3)


@pytest.mark.parametrize("seed", range(3))
def test_selection_is_independent_of_order_and_of_processes(seed):
    cases = random.Random(seed).sample(CASES, len(CASES))
    selections = [select_viewers(cases[::2]), select_viewers(cases[1::2])]
    assert list(selections[0].merge(selections, CASES)) == ["case0", "case1", "case2"]


def test_case_beyond_the_limit_is_not_rendered():
    select_viewers(CASES[:3]).add_case(CASES[3], SCAN, fail_to_render)


def test_previous_page_supplies_its_viewers(tmp_path):
    selection = ViewerSelection(len(CASES))
    selection.load_page(write_report(tmp_path / "report.html", CASES, (8, 8)), CASES)
    selection.add_case(CASES[0], SCAN, fail_to_render)
    assert list(selection.merge([selection], CASES)) == ["case0", "case1", "case2"]


def test_viewer_of_a_changed_mask_is_discarded():
    selection = select_viewers(CASES[:2])
    assert list(selection.merge([selection], [create_summary("case0", fingerprint="edited"), CASES[1]])) == ["case1"]
