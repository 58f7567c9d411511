import pytest

from clms_monai.reporting.prediction_report import create_prediction_findings
from clms_monai.reporting.prediction_tables import build_case_table, build_size_table, format_size
from tests.reporting.factories import create_summary, write_report


def test_empty_masks_rank_first_and_corrected_masks_last():
    cases = [
        create_summary("empty", 0.3, sizes=(0,)),
        create_summary("low", 0.2),
        create_summary("high", 0.9),
        create_summary("corrected", 0.1, is_corrected=True),
    ]
    assert sorted(cases[1:] + cases[:1], key=lambda case: case.review_rank) == cases


def test_verdict_makes_no_claim_of_accuracy():
    (finding,) = create_prediction_findings([create_summary("a", 0.98), create_summary("b", 0.99)], [])
    assert finding.headline == "The model segmented 2 cases. Whether their masks are right is not known."
    assert finding.detail.endswith("Begin with a, where the model is least certain.")


def test_unrated_masks_are_not_called_uncertain():
    (finding,) = create_prediction_findings([create_summary("a", None), create_summary("b", None)], [])
    assert "certain" not in finding.detail


def test_failed_empty_and_unmeasured_cases_are_named():
    findings = create_prediction_findings([create_summary("a", sizes=(0,)), create_summary("b", sizes=())], ["c"])
    assert [finding.headline.partition(".")[0] for finding in findings[1:]] == [
        "1 case failed, without a mask: c",
        "The model found nothing in 1 case: a",
        "There are no measurements of 1 case: b",
    ]


def test_case_table_keeps_units_apart():
    cases = [create_summary("a", component_counts=(2,)), create_summary("b", sizes=(300,), unit="voxels")]
    table = build_case_table(cases, ["gland"])
    assert table.header == ["Rank", "Case", "Quality", "gland\nml", "gland\nvoxels", "Notes"]
    assert table.rows == [["1", "a", "0.500", "12.0", "–", "gland in 2 parts"], ["2", "b", "0.500", "–", "300", ""]]


def test_case_table_sums_many_classes():
    case = create_summary("a", sizes=(1.5,) * 20 + (0,) * 80, component_counts=(1,) * 20 + (0,) * 80)
    table = build_case_table([case], [f"class{index}" for index in range(100)])
    assert table.rows == [["1", "a", "0.500", "30.0", "80 classes absent"]]


def test_size_table_excludes_masks_without_the_class():
    cases = [create_summary(str(size), sizes=(size,)) for size in (0, 10, 20, 60)]
    assert build_size_table(cases, ["gland"]).rows == [["gland", "ml", "3 of 4", "20.0", "10.0", "60.0"]]


@pytest.mark.parametrize(("size", "expected"), [(0, "0"), (0.00123, "0.0012"), (0.5, "0.50"), (1234.56, "1234.6")])
def test_small_volume_is_not_rounded_to_zero(size, expected):
    assert format_size(size, "ml") == expected


@pytest.mark.slow
def test_report_of_1000_large_cases_is_under_30_mb(tmp_path):
    cases = [create_summary(f"case{index}", index / 1000) for index in range(1000)]
    path = write_report(tmp_path / "report.html", cases, shape=(320, 320, 80))
    assert 20e6 < path.stat().st_size < 30e6
    assert path.read_text(encoding="utf-8").count(">case999<") == 1
