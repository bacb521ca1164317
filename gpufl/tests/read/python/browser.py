"""Uses report.html, hostile.html and hostile.svg in Chromium, as a reader would.

With GPUFL_TEST_SCREENSHOTS set to a folder, it leaves pictures there.
"""

import os
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

problems = []


def visit(page, name):
    url = Path(name).resolve().as_uri()
    page.on("console", lambda m: m.type in ("error", "warning") and problems.append(m.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: (problems.append("a name ran as code"), dialog.dismiss()))
    page.on("request", lambda request: request.url != url and problems.append(request.url))
    page.goto(url)
    return page


def picture(page, name, **options):
    if folder := os.environ.get("GPUFL_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png", **options)


def use_report(page):
    expect(page.locator(".finding").first).to_contain_text("train.py:32")
    expect(page.locator("#charts svg polyline")).to_have_count(6)
    picture(page, "report")
    picture(page, "whole", full_page=True)
    frames = page.locator("#flame div")
    kinds = [page.locator(f"#flame .{kind}").first for kind in ("native", "python", "gpu")]
    assert len({box.evaluate("e => getComputedStyle(e).backgroundColor") for box in kinds}) == 3

    whole = frames.first.bounding_box()["width"]
    block = frames.filter(has_text="Block.forward (model.py:44)")
    assert block.bounding_box()["width"] < whole / 2
    block.click()
    assert block.bounding_box()["width"] == whole
    page.fill("#search", "flash_fwd(")
    page.fill("#search", "flash_f.d")
    expect(page.locator("#flame .match")).to_have_count(1)
    expect(page.locator("#matched")).to_contain_text("202 ms")
    block.hover()
    expect(page.locator("#tip")).to_contain_text("/app/model.py:44")
    picture(page, "zoomed")
    page.click("#reset")
    assert block.bounding_box()["width"] < whole / 2

    page.select_option("#frames", "python")
    expect(page.locator("#flame .native")).to_have_count(0)
    page.select_option("#type", "gpu-idle")
    expect(frames.filter(has_text="collate (data.py:58)")).to_have_count(1)

    headings = page.locator("#kernels th")
    column = headings.all_inner_texts().index("Mean")
    cells = page.locator(f"#kernels td:nth-child({column + 1})")
    for descending in (True, False):
        headings.nth(column).click()
        means = cells.evaluate_all("cells => cells.map(cell => Number(cell.dataset.value))")
        assert len(means) == 5 and means == sorted(means, reverse=descending), means

    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 420, "height": 900})
    page.wait_for_timeout(100)
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    picture(page, "narrow", full_page=True)


def read_hostile(page, name):
    assert page.locator("img").count() == 0
    assert "<img src=x onerror=alert(1)>" in page.evaluate("document.documentElement.textContent")
    picture(page, name)


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=sys.argv[1], args=["--disable-quic"])
    context = browser.new_context(viewport={"width": 1400, "height": 1040}, offline=True)
    context.set_default_timeout(120_000)
    use_report(visit(context.new_page(), "report.html"))
    page = visit(context.new_page(), "hostile.html")
    page.locator("#flame .gpu").hover()
    expect(page.locator("#tip")).to_contain_text("</script><img")
    read_hostile(page, "hostile-page")
    read_hostile(visit(context.new_page(), "hostile.svg"), "hostile-svg")
    browser.close()
assert not problems, problems
print("the pages work")
