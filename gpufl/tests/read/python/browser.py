"""Uses the pages in this folder in Chromium, as a reader would.

The arguments are Chromium's path and the functions to run, each on report.html in a new tab. With
GPUFL_TEST_SCREENSHOTS set to a folder, each leaves a picture there.
"""

import os
import re
import sys
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 60_000
HOSTILE = "</script><img src=x onerror=alert(1)>"


def visit(page, name, address=""):
    page.goto(f"{Path(name).resolve().as_uri()}#{address}")


def follow(within, name):
    within.get_by_role("link", name=name, exact=True).first.click()


def fact(page, title):
    return page.locator(f"#detail dt:text-is('{title}') + dd")


def frame(page, name):
    return page.locator("#flame").get_by_role("button", name=name, exact=True)


def in_sight(page):
    """The timeline's start and end, as its address has them."""
    address = parse_qs(urlsplit(page.url).fragment)
    return int(address["from"][0]), int(address["to"][0])


def moved(page, action):
    """The time in sight once `action` has changed it."""
    before = page.url
    action()
    expect(page).not_to_have_url(before)
    return in_sight(page)


def tables(page):
    expect(page.locator(".finding").first).to_contain_text("train.py:32")
    expect(page.locator(".finding").first).to_contain_text("--source DIR")
    expect(page.locator("#charts canvas")).to_have_count(3)
    expect(page.locator("#idle-time dl")).to_contain_text("running this code on a CPU")

    kernels = page.locator("#kernels")
    rows = kernels.locator("tbody tr:visible")
    expect(rows).to_have_count(3)
    kernels.get_by_role("button", name="… and 2 more").click()
    expect(rows).to_have_count(5)
    column = kernels.locator("th").all_inner_texts().index("Mean")
    cells = kernels.locator(f"td:nth-child({column + 1})")
    for descending in (True, False):
        kernels.get_by_role("button", name="Mean").click()
        means = cells.evaluate_all("cells => cells.map(cell => Number(cell.dataset.value))")
        assert len(means) == 5 and means == sorted(means, reverse=descending), means
    page.go_back()
    expect(rows).to_have_count(3)

    # Only the kernel's whole name has this word.
    kernels.get_by_role("searchbox").fill("TensorIteratorBase")
    expect(rows).to_contain_text(["GeluCUDAKernelImpl"])
    page.reload()
    expect(kernels.get_by_role("searchbox")).to_have_value("TensorIteratorBase")
    expect(rows).to_have_count(1)


def details(page):
    detail = page.locator("#detail")
    page.locator("#kernels").get_by_role("link", name="flash_fwd_kernel").click()
    expect(fact(page, "GPU time")).to_contain_text(re.compile(r"^202 ms .* 480 operations"))
    detail.get_by_role("button", name="Copy").click()
    expect(detail.get_by_role("button", name="Copied")).to_be_visible()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.startswith("void pytorch_flash::") and copied.endswith("(Flash_fwd_params)")

    follow(detail.get_by_label("Launched by"), "Attention.forward (model.py:21)")
    expect(fact(page, "GPU time")).to_contain_text("350 ms")
    expect(detail.get_by_label("Kernels and copies").get_by_role("link")).to_have_count(2)
    follow(detail, "Show in the flame graph")
    expect(page.locator("#flame .match")).to_have_text("Attention.forward (model.py:21)")
    page.go_back()
    page.go_back()
    expect(detail.locator("h2")).to_contain_text("flash_fwd_kernel")
    expect(page.locator("#kernels")).to_be_in_viewport()

    page.locator(".finding a").first.click()
    expect(fact(page, "Line")).to_have_text("train (train.py:32)")
    follow(detail, "[idle: before launch]")
    expect(detail).to_contain_text("The next work came too late")
    page.keyboard.press("Escape")
    expect(detail).to_have_count(0)

    visit(page, "report.html", "view=flame&zoom=1e9.x&type=none&show=name:1e9")
    expect(detail).to_contain_text("nothing at that address")
    expect(frame(page, "all")).to_be_visible()


def flame_graph(page):
    names = page.locator(":is(#source-lines, #kernels) td:first-child").all_text_contents()
    follow(page, "Flame graph")
    search, matched = page.get_by_label("Search frames"), page.locator("#matched")
    assert len(names) > 8
    for name in names:
        search.fill(name)
        expect(page.locator("#flame .match").first).to_have_attribute("aria-label", name)
    search.fill("flash_f.d")
    expect(matched).to_contain_text("202 ms")
    search.fill("collate (data.py:58)")
    follow(matched, "There is one in Idle time.")
    expect(frame(page, "collate (data.py:58)")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Measure")).to_have_value("gpu-time")
    expect(frame(page, "collate (data.py:58)")).to_have_count(0)
    search.fill("")

    # The graph is now higher than the window.
    expect(page.locator("#flame .native")).to_have_count(0)
    page.get_by_label("Frames", exact=True).select_option("all")
    page.set_viewport_size({"width": 1400, "height": 300})
    expect(frame(page, "cuLaunchKernel").first).to_be_attached()
    assert page.locator("#flame").evaluate("it => it.scrollHeight > it.clientHeight + 22")
    expect(page.locator("#flame .gpu").first).to_be_in_viewport(ratio=0.9)

    block = frame(page, "Block.forward (model.py:44)")
    before, whole = block.bounding_box(), frame(page, "all").bounding_box()["width"]
    assert before["width"] < whole / 2
    block.click()
    expect(page.locator("#flame .gpu")).to_have_count(2)
    assert (block.bounding_box()["width"], block.bounding_box()["y"]) == (whole, before["y"])
    block.hover()
    expect(page.locator("#tip")).to_contain_text("/app/model.py:44")
    page.go_back()
    expect(page.get_by_role("button", name="Reset zoom")).to_be_disabled()
    assert block.bounding_box() == before


def timeline(page):
    detail, canvas = page.locator("#detail"), page.locator("#timeline canvas")
    follow(page, "Timeline")
    opening = page.locator("#overview b").get_attribute("style")
    follow(page, "Whole run")
    expect(page.locator("#overview b")).not_to_have_attribute("style", opening)
    follow(page, "Steady state")
    expect(page.locator("#overview b")).to_have_attribute("style", opening)
    expect(page.locator("#missing")).to_have_count(0)

    page.get_by_label("Slowest steps").select_option(index=1)
    expect(fact(page, "Against a typical one")).to_contain_text("+")
    follow(page, "Typical step")
    expect(fact(page, "Work")).to_have_text("39 operations")
    expect(detail.get_by_label("Idle time by line")).to_contain_text("collate (data.py:58)")

    def click_middle_of(lane):
        """The lanes of the first process, which are 20 pixels high under their headings."""
        top = {"stream": 132, "idle": 172}[lane] + 10
        canvas.click(position={"x": (canvas.bounding_box()["width"] + 112) / 2, "y": top})

    follow(detail, "collate (data.py:58)")
    moved(page, lambda: follow(detail, "Show in the timeline"))
    click_middle_of("idle")
    expect(detail.locator("h2")).to_have_text("One gap[idle: on CPU]")
    follow(fact(page, "Ended by"), "[copy host_to_device]")
    expect(fact(page, "Launched by")).to_have_text("train (train.py:32)")
    expect(fact(page, "Launch to start")).to_have_text("8.00 µs")
    expect(fact(page, "Size")).to_have_text("32.0 MiB")
    start, end = moved(page, lambda: follow(detail, "Zoom to it"))
    canvas.hover(position={"x": 500, "y": 142})
    expect(page.locator("#tip")).to_contain_text("671 µs")

    page.keyboard.down("Control")
    closer = moved(page, lambda: page.mouse.wheel(0, -100))
    page.keyboard.up("Control")
    assert start < closer[0] < closer[1] < end
    page.mouse.down()
    later = moved(page, lambda: page.mouse.move(300, 260))
    page.mouse.up()
    assert later[0] > closer[0] and abs(later[1] - later[0] - (closer[1] - closer[0])) <= 2
    page.reload()
    expect(fact(page, "Size")).to_have_text("32.0 MiB")
    assert in_sight(page) == later


def keyboard(page):
    status, press = page.locator(".status"), page.keyboard.press
    follow(page, "Flame graph")
    page.get_by_label("Search frames").focus()
    for key in ["Tab", "ArrowDown", "ArrowDown", "ArrowRight"]:
        press(key)
    expect(frame(page, "train (train.py:33)")).to_be_focused()
    press("Enter")
    expect(frame(page, "train (train.py:34)")).to_have_count(0)
    press("Enter")
    expect(page.locator("#detail h2")).to_contain_text("train (train.py:33)")

    follow(page, "Timeline")
    follow(page, "Typical step")
    expect(status).to_contain_text("steady state")
    page.get_by_label("Frames").focus()
    press("Tab")
    press("ArrowDown")
    expect(status).to_contain_text("Stream 7")
    press("Enter")
    expect(fact(page, "Stream")).to_have_text("7")
    opened = page.url
    press("ArrowRight")
    press("Enter")
    expect(page).not_to_have_url(opened)
    start, end = in_sight(page)
    closer = moved(page, lambda: press("f"))
    assert closer[1] - closer[0] < (end - start) / 10
    assert moved(page, lambda: press("d"))[0] > closer[0]


def phone(page):
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    row = page.locator("#kernels tbody tr").first
    row.scroll_into_view_if_needed()
    for cell in row.locator("td").all():
        expect(cell).to_be_in_viewport(ratio=0.99)
    row.get_by_role("link").click()
    for view in ["Timeline", "Flame graph", "Ranks", "Summary"]:
        follow(page.locator("#views"), view)
        expect(page.locator("#views [aria-current]")).to_have_text(view)
        expect(page.locator("#detail h2")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, view


def long_run(page):
    follow(page.locator("#slow-steps"), "150")
    expect(page.locator("#detail").get_by_label("Idle time by line")).to_contain_text("train.py:9")
    follow(page, "Timeline")
    expect(page.locator("#overview i").nth(1)).to_be_attached()
    follow(page, "Steady state")
    expect(page.locator("#missing")).to_contain_text("--since +")
    follow(page, "Typical step")
    expect(page.locator("#missing")).to_have_count(0)
    expect(page.locator("#detail").get_by_label("GPU time by line")).to_contain_text("1,494 more")


def modules(page):
    folded = "Net.layers.*.mlp.0 \N{MULTIPLICATION SIGN}3"
    follow(page.locator("#modules"), folded)
    expect(fact(page, "GPU time")).to_contain_text("9.00 ms (45.0%)")
    follow(page.locator("#detail"), "AddmmBackward0")
    expect(fact(page, "GPU time")).to_contain_text("6.00 ms")
    follow(page, "Flame graph")
    for name, time in [(folded, "9.00 ms"), ("fused: add, mul", "1.00 ms")]:
        page.get_by_label("Search frames").fill(name)
        expect(page.locator("#matched")).to_contain_text(time)


def source(page):
    finding = page.locator(".finding").first
    expect(finding.locator(".marked")).to_contain_text("x = load(batch)")
    expect(finding.locator(".warning")).to_have_count(0)
    follow(finding, "The whole file")
    expect(page.locator("#source .marked")).to_contain_text("x = load(batch)")
    expect(page.locator("#source th")).to_have_text(
        ["GPU time", "Idle", "Memory", "Line", "train.py"]
    )
    cells = page.locator("#source tbody tr").last.locator("td")
    code = "model(x)  # </script><img src=x>"
    expect(cells).to_have_text(["300 ms", re.compile("µs"), "3.00 GiB", "4", code])
    follow(cells, "3.00 GiB")
    expect(fact(page, "Memory at the peak")).to_have_text("3.00 GiB")


def ranks(page):
    follow(page, "Ranks")
    expect(page.locator("#highest")).to_contain_text("highest in rank 2, at 30.0 ms")
    canvas = page.locator("#rank-map canvas")
    column = canvas.evaluate("it => [...it.getContext('2d').getImageData(600, 36, 1, 100).data]")
    colours = [column[4 * 28 * row :][:2] for row in range(4)]
    assert [red > 2 * green for red, green in colours] == [False, False, True, False]
    canvas.click(position={"x": 600, "y": 36 + 28 * 2})
    expect(fact(page, "Process")).to_contain_text("Rank 2")
    expect(fact(page, "In collectives")).to_have_text("2.00 ms")
    for key in ["ArrowDown", "ArrowDown", "ArrowRight", "Enter"]:
        canvas.press(key)
    expect(page.locator("#detail h2")).to_contain_text("step 1")
    expect(fact(page, "In collectives")).to_have_text("12.0 ms")


def comparison(page):
    visit(page, "diff.html")
    expect(page.locator("h1")).to_contain_text("+45.5%")
    follow(page.locator("#summary"), "head (model.py)")
    expect(page.locator("#detail").get_by_label("Kernels and copies")).to_contain_text("new")
    follow(page.locator("#summary"), "gemm")
    expect(fact(page, "Change")).to_have_text("+50.0%")
    follow(page, "Flame graph")
    expect(page.locator("#flame .gpu")).to_have_text(["gemm [+50.0%]", "new [new]"])
    page.get_by_label("Widths").select_option("A")
    expect(page.locator("#flame .gpu")).to_have_text(["gemm [+50.0%]", "old [gone]"])


def hostile_names(page):
    def check(selector):
        expect(page.locator(selector).first).to_contain_text(HOSTILE)
        assert page.locator("img").count() == 0

    page.locator("#kernels td a").click()
    check("#detail pre")
    follow(page.locator("#detail"), "Show in the timeline")
    canvas = page.locator("#timeline canvas")
    for key in ["ArrowDown", "Enter"]:
        canvas.press(key)
    expect(fact(page, "Process")).to_contain_text(HOSTILE)
    check(".status")
    for name in ["report.html", "diff.html"]:
        visit(page, name, "view=flame")
        page.locator("#flame .gpu").hover()
        check("#tip")
        page.locator("#flame .gpu").click()
        check("#detail pre")
    visit(page, "flame.svg")
    check("svg")


def run(browser, name):
    problems = []
    context = browser.new_context(
        viewport={"width": 1400, "height": 900},
        offline=True,
        permissions=["clipboard-read", "clipboard-write"],
    )
    context.set_default_timeout(TIMEOUT_MS)
    page = context.new_page()
    page.on("console", lambda m: m.type in ("error", "warning") and problems.append(m.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: (problems.append("a name ran as code"), dialog.dismiss()))
    page.on("request", lambda it: it.is_navigation_request() or problems.append(it.url))
    try:
        visit(page, "report.html")
        page.wait_for_selector("#views")
        globals()[name](page)
    finally:
        if folder := os.environ.get("GPUFL_TEST_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{name}.png")
        assert not problems, problems
    context.close()


expect.set_options(timeout=TIMEOUT_MS)
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=sys.argv[1], args=["--disable-quic"])
    for name in sys.argv[2:]:
        run(browser, name)
        print(name, end=" ")
