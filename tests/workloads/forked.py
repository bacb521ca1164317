"""Forks workers before CUDA starts, as multiprocessing does. Each prints its own stacks."""

import os
import sys
import time


def work(rank):
    import driver

    # The real cuInit takes at least this long, and gpufl learns of the fork meanwhile.
    time.sleep(0.3)
    for _ in range(5):
        driver.launch(f"rank_{rank}")
    driver.finish()
    sys.exit()


for rank in range(3):
    if os.fork() == 0:
        work(rank)
    os.wait()
