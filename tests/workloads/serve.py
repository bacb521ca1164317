"""Launches a kernel for each line of input, which names it."""

import sys

import driver


def handle(kernel):
    driver.launch(kernel)
    assert driver.cuda.cuCtxSynchronize() == 0


print("ready", flush=True)
for line in sys.stdin:
    handle(line.strip())
    print("ok", flush=True)
driver.finish()
