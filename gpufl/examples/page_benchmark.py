"""Times how long Chromium takes to open each view of an HTML report.

target/tools/venv/bin/python gpufl/examples/page_benchmark.py REPORT.html
"""

import shutil
import statistics
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

RUNS = 5
VIEWS = {"summary": "#views", "timeline": "#timeline canvas", "flame": "#flame .gpu"}
# The time from the start of loading to the frame after the one that has the element.
DRAWN = """selector => new Promise(function poll(resolve) {
    const isThere = document.querySelector(selector);
    requestAnimationFrame(() => isThere ? resolve(performance.now()) : poll(resolve));
})"""

report = Path(sys.argv[1]).resolve()
print(f"{report.stat().st_size / 1e6:.1f} MB")
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    for view, selector in VIEWS.items():
        seconds = []
        for _ in range(RUNS):
            page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
            page.goto(f"{report.as_uri()}#view={view}", wait_until="commit")
            seconds.append(page.evaluate(DRAWN, selector) / 1e3)
            page.close()
        median = statistics.median(seconds)
        print(f"{view}: {median:.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
