"""Take a screenshot of a report for the README. Requires Playwright, and Chromium on the PATH.

python docs/make_report_picture.py REPORT.html OUT.png
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

# Hides all but the findings, the main table, one plot and one case.
EXCERPT_CSS = """
section:not(#findings, #summary, #plots, #overlays), .plot ~ .plot, .viewer:not(:nth-of-type(2)), .lead, footer {
  display: none;
}
main { padding-bottom: 20px; }
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True, viewport={"width": 1160, "height": 600})
        page.goto(arguments.report.resolve().as_uri())
        page.add_style_tag(content=EXCERPT_CSS)
        page.screenshot(path=arguments.output, full_page=True)


if __name__ == "__main__":
    main()
