"""Forks workers before CUDA starts, as multiprocessing does: one for each input line.

Each prints its own stacks. With an argument, the parent has loaded the driver.
"""

import ctypes
import os
import sys


def work(name):
    import driver

    for _ in range(5):
        driver.launch(name)
    driver.finish()


def as_orphan(name):
    """Works once the process in between has gone, as a daemon does."""
    gone, alive = os.pipe()
    if os.fork() == 0:
        os.close(alive)
        os.read(gone, 1)
        work(name)


if sys.argv[1:]:
    ctypes.CDLL("libcuda.so.1")
print("ready", flush=True)
for line in sys.stdin:
    done, working = os.pipe()
    if os.fork() == 0:
        (as_orphan if line == "orphan\n" else work)(line.strip())
        sys.exit()
    os.close(working)
    os.read(done, 1)
    os.wait()
    print("ok", flush=True)
