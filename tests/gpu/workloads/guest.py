"""Runs a program's own profiler twice, with the same work before, between and after."""

import time

from facts import window

RETURN_SECONDS = 3
"""gpufl comes back about a second after the profiler's last call."""
ROUNDS = 5


def take_turns(work, synchronize, count_under_profiler):
    """Does the work ROUNDS times, and returns the facts."""
    windows, guest_saw = [], []
    for turn in range(ROUNDS):
        if turn % 2:
            guest_saw.append(count_under_profiler())
            time.sleep(RETURN_SECONDS)
            continue
        with window(synchronize) as span:
            work()
        windows.append(span)
    return {"windows": windows, "guest_saw": guest_saw}
