"""Launches through Python and C, and says whether perf's trampolines are on.

The argument is a library that calls back.
"""

import ctypes
import os
import sys
import threading
from pathlib import Path

import driver


def descend(depth):
    return descend(depth - 1) if depth else driver.launch("deep")


def called_back():
    for _ in range(20):
        descend(20)


def through_native():
    ctypes.CDLL(sys.argv[1]).plugin_call_back(ctypes.CFUNCTYPE(None)(called_back))


# What CPython writes for perf.
for name in (f"perf-{os.getpid()}.map", f"jit-{os.getpid()}.dump"):
    Path("/tmp", name).unlink(missing_ok=True)
print(sys.is_stack_trampoline_active())
through_native()
# Trampolines for these fill more than one of CPython's mappings.
for number in range(7000):
    eval(str(number))
thread = threading.Thread(target=through_native)
thread.start()
thread.join()
driver.finish()
