"""Tells whether a function has a uprobe, so that a workload can wait for gpufl to attach."""

import ctypes
import os
import time

BREAKPOINT = {"x86_64": b"\xcc", "aarch64": b"\xa0\x00\x20\xd4"}[os.uname().machine]


def is_probed(library, symbol):
    address = ctypes.cast(getattr(library, symbol), ctypes.c_void_p).value
    return BREAKPOINT in ctypes.string_at(address, 8)


def wait_for_probe(library, symbol, present=True):
    while is_probed(library, symbol) != present:
        time.sleep(0.01)
