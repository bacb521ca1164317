"""Forks workers before CUDA starts, as multiprocessing does. Each prints its own stacks."""

import os
import sys


def work(rank):
    import driver

    for _ in range(5):
        driver.launch(f"rank_{rank}")
    driver.finish()
    sys.exit()


for rank in range(3):
    if os.fork() == 0:
        work(rank)
    os.wait()
