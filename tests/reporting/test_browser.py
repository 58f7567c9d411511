"""The evaluation, adaptation and prediction reports in headless Chromium, opened from a file while offline."""

import shutil

import numpy as np
import pytest
from PIL import Image

from clms_monai.reporting.adaptation import write_adaptation_report
from tests.evaluation.factories import SPECIAL_CHARACTER_IDS, create_adaptation_record, run_evaluation, write_study
from tests.reporting.factories import create_summary, write_report

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM_PATH, reason="requires Chromium on the PATH")]


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM_PATH, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_report(browser):
    """Return a function that opens a report. Any script error, network request or broken image fails the test."""
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 800})
    errors = []

    def record_request(request):
        if not request.is_navigation_request():
            errors.append(request.url[:80])

    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", record_request)

    def open_path(path):
        page.goto(path.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert fits_viewport(page)
        return page

    yield open_path
    page.close()
    assert not errors


@pytest.fixture(scope="module")
def evaluation_report(tmp_path_factory):
    """The report, copied out of its output directory so that it cannot load other files."""
    directory = tmp_path_factory.mktemp("study")
    write_study(directory)
    run_evaluation(directory, "before", "after", names=["<i>old</i>", "new"], report=True)
    return shutil.copy(directory / "out/report.html", directory / "standalone.html")


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    """The report of 1,000 cases."""
    directory = tmp_path_factory.mktemp("large_study")
    rng = np.random.default_rng(0)
    Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(directory / "scan.png")
    for name in ("labels", "before", "after"):
        (directory / name).mkdir()
        for index in range(1000):
            Image.fromarray(rng.random((32, 32)) < 0.4).save(directory / name / f"case{index}.png")
    rows = "".join(f"case{index},scan.png,labels/case{index}.png\n" for index in range(1000))
    (directory / "manifest.csv").write_text("case,image,label\n" + rows)
    run_evaluation(directory, "before", "after", report=True)
    return directory / "out/report.html"


@pytest.fixture(scope="module")
def adaptation_report(tmp_path_factory):
    path = tmp_path_factory.mktemp("adaptation") / "report.html"
    write_adaptation_report(path, create_adaptation_record())
    return path


@pytest.fixture(scope="module")
def prediction_report(tmp_path_factory):
    """The cases of `SPECIAL_CHARACTER_IDS`, by decreasing quality."""
    cases = [create_summary(case_id, 0.9 - index / 10) for index, case_id in enumerate(SPECIAL_CHARACTER_IDS)]
    path = tmp_path_factory.mktemp("prediction") / "report.html"
    return write_report(path, cases, class_names=["<i>gland</i>"], failed_ids=["<i>lost</i>"])


@pytest.fixture
def prediction_page(open_report, prediction_report):
    return open_report(prediction_report)


@pytest.fixture
def evaluation_page(open_report, evaluation_report):
    return open_report(evaluation_report)


@pytest.fixture
def adaptation_page(open_report, adaptation_report):
    return open_report(adaptation_report)


@pytest.fixture
def viewer(evaluation_page):
    return evaluation_page.locator(".viewer").first


def fits_viewport(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def read_column(page, column_number, section="cases"):
    return page.locator(f"#{section} tbody tr:visible td:nth-child({column_number})").all_text_contents()


def get_aspect_ratio(locator):
    box = locator.bounding_box()
    return box["width"] / box["height"]


def test_findings_are_the_first_section(evaluation_page):
    text = evaluation_page.locator("section").first.inner_text()
    assert text.startswith("new: mean Dice rises from 0.417 to 0.875.")


def test_model_names_and_case_ids_are_escaped(evaluation_page):
    assert "<i>old</i> misses foreground entirely in 1 case" in evaluation_page.locator("section").first.inner_text()
    assert sorted(read_column(evaluation_page, 1)) == sorted(SPECIAL_CHARACTER_IDS)
    assert evaluation_page.locator("td *, .case *, .finding i, th i").count() == 0


def test_header_click_sorts_numerically(evaluation_page):
    evaluation_page.locator("#cases th", has_text="HD95").first.click()
    assert read_column(evaluation_page, 7) == ["1.00", "1.50", "2.00", "2.50", "3.00", "∞"]


def test_second_header_click_reverses_the_order(evaluation_page):
    header = evaluation_page.locator("#cases th", has_text="HD95").first
    header.click()
    header.click()
    assert read_column(evaluation_page, 7) == ["∞", "3.00", "2.50", "2.00", "1.50", "1.00"]


def test_viewer_shows_orientation_labels(viewer):
    assert viewer.locator(".slice").first.locator(".orientation-label").all_inner_texts() == list("ALPR")


def test_viewer_preserves_the_aspect_ratio(viewer):
    scan = viewer.locator(".scan").last
    expected = scan.evaluate("image => image.naturalWidth / image.naturalHeight")
    assert get_aspect_ratio(scan) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("selector", [".scan", ".overlay"])
def test_slider_changes_the_image(viewer, selector):
    image = viewer.locator(selector).last
    initial_uri = image.get_attribute("src")
    viewer.locator("input[type=range]").fill("6")
    assert viewer.locator("output").inner_text() == "7"
    assert image.get_attribute("src") != initial_uri


def test_arrow_key_selects_the_previous_slice(evaluation_page, viewer):
    viewer.locator("input[type=range]").fill("6")
    viewer.locator(".overlay").last.click()
    evaluation_page.keyboard.press("ArrowLeft")
    assert viewer.locator("output").inner_text() == "6"


def test_mouse_wheel_selects_the_previous_slice(evaluation_page, viewer):
    viewer.locator("input[type=range]").fill("6")
    viewer.locator(".overlay").last.click()
    evaluation_page.mouse.wheel(0, -100)
    playwright.expect(viewer.locator("output")).to_have_text("6")


def test_checkbox_hides_the_overlays(viewer):
    viewer.get_by_label("Masks").uncheck()
    assert not viewer.locator(".overlay").last.is_visible()


def test_print_layout_fits_a4(evaluation_page):
    evaluation_page.emulate_media(media="print")
    evaluation_page.set_viewport_size({"width": 680, "height": 1000})  # A4 without its margins
    assert fits_viewport(evaluation_page)


def test_print_layout_hides_the_controls(evaluation_page):
    evaluation_page.emulate_media(media="print")
    assert evaluation_page.locator("input:visible").count() == 0


def test_report_of_1000_cases_is_under_6_mb(large_report):
    # Four volumes in the viewer would add at most 4 * MAX_BYTES_PER_CASE, which has its own test.
    assert large_report.stat().st_size < 6e6


def test_filter_matches_case_ids_ignoring_letter_case(open_report, large_report):
    page = open_report(large_report)
    page.locator("#cases th").first.click()
    page.locator("#cases input").fill("CASE99")
    assert read_column(page, 1) == ["case99", *(f"case99{digit}" for digit in range(10))]


def test_adaptation_report_escapes_user_text(adaptation_page):
    assert adaptation_page.locator("h1").inner_text() == "Adaptation to <i>north</i>"
    assert adaptation_page.locator(".finding strong").inner_text() == "Kept <u>teacher</u>."
    assert read_column(adaptation_page, 2, "review") == SPECIAL_CHARACTER_IDS


def test_adaptation_report_marks_the_selected_candidate(adaptation_page):
    assert read_column(adaptation_page, 2, "candidates") == ["", "kept"]


def test_adaptation_report_has_a_canonical_panel_only_with_a_canonical_image(adaptation_page):
    assert [viewer.locator(".panel").count() for viewer in adaptation_page.locator(".viewer").all()] == [4, 3]


def test_adaptation_report_applies_the_pixel_spacing(adaptation_page):
    assert get_aspect_ratio(adaptation_page.locator(".slice").last) == pytest.approx(2, rel=0.01)


def test_prediction_report_begins_with_the_verdict_and_the_privacy_notice(prediction_page):
    text = prediction_page.locator("section").first.inner_text()
    assert text.startswith("The model segmented 6 cases. Whether their masks are right is not known.")
    assert "This page shows patients' images" in text


def test_prediction_report_lists_the_lowest_quality_first(prediction_page):
    assert read_column(prediction_page, 2) == SPECIAL_CHARACTER_IDS[::-1]
    assert prediction_page.locator(".viewer .case").all_text_contents() == SPECIAL_CHARACTER_IDS[::-1]


def test_prediction_report_escapes_user_text(prediction_page):
    assert prediction_page.locator(".legend").first.inner_text().strip() == "<i>gland</i> 12.0 ml"
    assert prediction_page.locator("td a *, .case *, .finding i, th i, h1 *").count() == 0


def test_case_id_links_to_its_viewer_after_sorting(prediction_page):
    prediction_page.locator("#cases th", has_text="Case").click()
    link = prediction_page.locator("#cases td a").first
    link.click()
    assert prediction_page.locator(":target .case").text_content() == link.text_content()


def test_prediction_viewer_shows_three_planes_in_physical_proportions(prediction_page):
    panels = prediction_page.locator(".viewer").first.locator(".panel")
    assert panels.locator("b").all_inner_texts() == ["Axial", "Coronal", "Sagittal"]
    ratios = [get_aspect_ratio(image) for image in panels.locator(".scan").all()]
    assert ratios == pytest.approx([1, 32 / 24, 32 / 24], rel=0.01)


def test_slider_moves_the_slice_marker_and_keeps_the_sections(prediction_page):
    viewer = prediction_page.locator(".viewer").first
    section = viewer.locator(".sections .scan").first
    section_uri = section.get_attribute("src")
    viewer.locator("input[type=range]").fill("0")
    offset = viewer.locator(".slice-marker").first.bounding_box()["y"] - section.bounding_box()["y"]
    assert viewer.locator("output").inner_text() == "2"
    assert offset / section.bounding_box()["height"] == pytest.approx(10.5 / 12, abs=0.01)
    assert section.get_attribute("src") == section_uri


@pytest.mark.parametrize(("media", "width"), [("screen", 390), ("print", 680)])
def test_prediction_report_fits_a_phone_and_a4(prediction_page, media, width):
    prediction_page.emulate_media(media=media)
    prediction_page.set_viewport_size({"width": width, "height": 1000})
    assert fits_viewport(prediction_page)


def test_prediction_report_of_1000_images_has_every_row_and_100_viewers(open_report, tmp_path):
    cases = [create_summary(f"case{index}", index / 1000, unit="pixels") for index in range(1000)]
    page = open_report(write_report(tmp_path / "report.html", cases, shape=(32, 32)))
    assert page.locator("#cases tbody tr").count() == 1000
    assert page.locator(".viewer .case").all_text_contents() == [f"case{index}" for index in range(100)]
    assert "images of 100 of the 1,000 cases" in page.locator("#masks .lead").inner_text()
