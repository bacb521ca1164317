"""How a workload tells a check what it did: one line of JSON on standard output."""

import json
import time
from contextlib import contextmanager


def tell(**facts):
    print(json.dumps(facts), flush=True)


@contextmanager
def time_range(synchronize):
    """Yields a dict that gets the wall-clock times between which the block's GPU work ran.

    The GPU is idle for a while on either side of each time, so that a small error in a
    profiler's clock moves no operation across it.
    """

    def quiet_moment():
        synchronize()
        time.sleep(0.02)
        moment = time.time_ns()
        time.sleep(0.02)
        return moment

    span = {"start_ns": quiet_moment()}
    yield span
    span["end_ns"] = quiet_moment()
