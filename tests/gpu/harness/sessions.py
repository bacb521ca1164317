"""Follows a shim's sessions with CUPTI, by the lines that it prints when asked to."""

import time

from harness.job import Job

DEBUG = {"GPUFL_SHIM_DEBUG": "1"}
"""The environment that asks for the lines."""
OPENED, ENDED, STAYS = ": session opened", ": session ended", ": CUPTI stays"


def opened(job: Job) -> int:
    return job.errors().count(OPENED)


def ended(job: Job) -> int:
    return job.errors().count(ENDED)


def is_open(job: Job) -> bool:
    errors = job.errors()
    return errors.rfind(OPENED) > errors.rfind(ENDED)


def wait(job: Job, until_open: bool) -> None:
    job.wait_until(lambda: not job.running or is_open(job) == until_open, timeout=20)
    job.must_be_running()


def watch(job: Job, seconds: float) -> list[tuple[int, int]]:
    """Waits, and gives the wall-clock span of each session that opened and ended meanwhile."""
    spans, opened_ns, was_open = [], None, is_open(job)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        job.keep_running(0.01)
        if is_open(job) == was_open:
            continue
        was_open = not was_open
        if was_open:
            opened_ns = time.time_ns()
        elif opened_ns:
            spans.append((opened_ns, time.time_ns()))
    return spans
