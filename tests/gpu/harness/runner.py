"""Runs checks side by side or alone, each within its time, and prints their results."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.context import Context
from harness.job import kill_all
from harness.registry import Check
from harness.result import Result

# More processes than this would wait for each other's turn on the GPU.
SIDE_BY_SIDE = 16


def run_all(checks: list[Check], gpufl: Path, work: Path, time_limit: float) -> list[Result]:
    end = time.monotonic() + time_limit

    def run(check: Check) -> Result:
        result = _run(check, gpufl, work / check.name, end)
        # One write, so that the results of checks that end together do not mix.
        print(f"{result}\n", end="", flush=True)
        return result

    # The shared checks go first, and bring the frameworks into the page cache for the timed ones.
    shared = sorted((check for check in checks if not check.alone), key=lambda c: -c.timeout)
    pool = ThreadPoolExecutor(SIDE_BY_SIDE)
    try:
        return [*pool.map(run, shared), *(run(check) for check in checks if check.alone)]
    finally:
        # Jobs have their own sessions, so an interrupt from the terminal does not reach them.
        pool.shutdown(wait=False, cancel_futures=True)
        kill_all()


def _run(check: Check, gpufl: Path, folder: Path, end: float) -> Result:
    result = Result(check.name)
    start = time.monotonic()
    if missing := check.missing():
        result.skipped = f"needs {', '.join(missing)}"
        return result
    if start >= end:
        result.expect("started", False, "no: the run's time limit had passed")
        return result
    folder.mkdir()
    deadline = min(start + check.timeout, end)
    context = Context(result, gpufl, folder, deadline)

    def attempt() -> None:
        with context.part("the check"):
            check.body(context)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    # A job's own time-out comes first and says more. This one catches a check's stuck Python.
    thread.join(deadline - start + 2)
    if thread.is_alive():
        result.expect("finished", False, "no: it ran out of time")
    context.kill_jobs()
    if not result.findings:
        result.expect("measured something", False, "no")
    result.seconds = time.monotonic() - start
    return result


def closing_lines(results: list[Result]) -> str:
    counts = Counter(result.status for result in results)
    lines = [f"{r.status}: {r.name}" for r in results if r.status != "passed"]
    total = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    return "\n".join([*lines, total])
