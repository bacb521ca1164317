"""A real notebook, and its output in a real browser."""

import json
import shutil
from pathlib import Path

import nbformat
from jobs import FIXTURES, Jobs
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from playwright.sync_api import expect, sync_playwright

from gpufl_profiler import Recording

CELLS = [
    "import driver\nfrom gpufl_profiler import profile, scope\ndriver.launch('before')",
    "with profile('run') as run, scope('cell'):\n    driver.launch('inside')\nrun",
    "driver.launch('after')\nrun.table('kernels')['name'].to_pylist()",
]


def test_a_notebook_records_one_cell_and_shows_its_report(either: Jobs) -> None:
    # Jupyter makes the connection file for root alone.
    share = ["sh", "-c", f'chown {either.user.pw_uid} "$0" && exec "$@"', "{connection_file}"]
    kernel = either.command(either.python, "-m", "ipykernel_launcher", "-f", "{connection_file}")
    (either.folder / "job").mkdir()
    (either.folder / "job/kernel.json").write_text(json.dumps({"argv": [*share, *kernel]}))
    manager = AsyncKernelManager(
        kernel_name="job",
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(either.folder)]),
        connection_file=str(either.folder / "connection.json"),
    )
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    client = NotebookClient(notebook, km=manager)
    client.execute(cwd=either.folder, env=either.environment, cleanup_kc=True)

    assert either.launches("run", "range_path", "source_line") == {("inside", "cell", 2): 1}
    summary, shown = notebook.cells[1].outputs
    assert summary.name == "stderr" and "inside" in summary.text
    assert "<iframe" in shown.data["text/html"] and "inside" in shown.data["text/html"]
    assert "Summary" in shown.data["text/plain"]
    assert notebook.cells[2].outputs[0].data["text/plain"] == "['inside']"


def test_the_report_works_in_a_page_and_cannot_touch_it(tmp_path: Path) -> None:
    file = tmp_path / "notebook.html"
    report = Recording(FIXTURES / "training")._repr_html_()
    file.write_text(f'<meta charset="utf-8"><h1>Notebook</h1>{report}')
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.goto(file.as_uri())
        (frame,) = page.main_frame.child_frames
        frame.get_by_role("link", name="Over time").click()
        # A script draws the charts, and the link must scroll to them, not load the notebook.
        expect(frame.locator("#charts > *").first).to_be_in_viewport()
        assert frame.evaluate("() => { try { parent.document } catch (e) { return e.name } }") == (
            "SecurityError"
        )
        expect(page.locator("h1, h2, style, script")).to_have_text(["Notebook"])
