import numpy as np
import pytest
from PIL import Image

from clms_monai.reporting.adaptation import write_adaptation_report, write_comparison_figure
from tests.evaluation.factories import create_adaptation_record, create_block_mask


@pytest.mark.parametrize("label", [None, create_block_mask()[..., 2]], ids=["unlabelled", "labelled"])
@pytest.mark.parametrize(("has_canonical", "panel_count"), [(True, 4), (False, 3)])
def test_comparison_figure_has_one_panel_per_image(tmp_path, label, has_canonical, panel_count):
    example = create_adaptation_record().examples[0]
    write_comparison_figure(
        tmp_path / "figure.png",
        scan=np.dstack([example.scan, example.scan, example.canonical]),
        canonical=example.canonical if has_canonical else None,
        before=example.before,
        after=example.after,
        label=label,
    )
    with Image.open(tmp_path / "figure.png") as image:
        assert image.width == 450 * panel_count


def test_report_is_deterministic(tmp_path):
    for name in ("first.html", "second.html"):
        write_adaptation_report(tmp_path / name, create_adaptation_record())
    assert (tmp_path / "first.html").read_bytes() == (tmp_path / "second.html").read_bytes()


def test_report_omits_empty_sections(tmp_path):
    record = create_adaptation_record(site=None, losses=[], candidates=[], selected_name=None, review=[], examples=[])
    write_adaptation_report(tmp_path / "report.html", record)
    assert "<h2>" not in (tmp_path / "report.html").read_text(encoding="utf-8")
