"""Runs a program's own profiler twice, with the same work before, between and after."""

import time

from facts import time_range

RETURN_SECONDS = 3
"""gpufl comes back about a second after the profiler's last call."""
ROUNDS = 5


def take_turns(work, synchronize, count_under_profiler):
    """Does the work ROUNDS times, and returns the facts."""
    time_ranges, guest_saw = [], []
    for turn in range(ROUNDS):
        if turn % 2:
            guest_saw.append(count_under_profiler())
            time.sleep(RETURN_SECONDS)
            continue
        with time_range(synchronize) as span:
            work()
        time_ranges.append(span)
    return {"time_ranges": time_ranges, "guest_saw": guest_saw}
