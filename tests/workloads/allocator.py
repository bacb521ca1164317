"""Plays PyTorch's CUDA allocator, by reporting blocks to a real libc10.so as that allocator does.

The arguments are the library and a scenario.
"""

import ctypes
import itertools
import os
import sys
from collections import Counter

from probed import is_probed, wait_for_probe

REPORT_BLOCK = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
REPORT_OUT_OF_MEMORY = "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE"
CPU, CUDA = 0, 1
MIB = 1 << 20
RESERVED = 4096 * MIB

c10 = ctypes.CDLL(sys.argv[1])
cuda = ctypes.CDLL("libcuda.so.1")
addresses = itertools.count(1 << 40, 1 << 32)
allocated = Counter()


def call(symbol, *arguments):
    getattr(c10, symbol)(*map(ctypes.c_int64, arguments))


def report(address, size, gpu, kind=CUDA):
    allocated[gpu, kind] += size
    call(REPORT_BLOCK, address, size, allocated[gpu, kind], RESERVED, gpu << 8 | kind)


# The allocator is a library, so its frames must not be taken for the program's.
LIBRARY = "/site-packages/allocator.py"


def allocate(size, gpu=0, kind=CUDA):
    address = next(addresses)
    report(address, size, gpu, kind)
    return address, size, gpu


def free(address, size, gpu):
    report(address, -size, gpu)


def fail(size):
    call(REPORT_OUT_OF_MEMORY, size, allocated[0, CUDA], RESERVED, CUDA)


for function in (call, report, allocate, fail):
    function.__code__ = function.__code__.replace(co_filename=LIBRARY)


def step(layers):
    kept = [allocate(8 * MIB) for _ in range(layers)]  # line: activations
    free(*allocate(20 * MIB))  # line: workspace
    for block in kept:
        free(*block)


def train():
    wait_for_probe(c10, REPORT_BLOCK)
    allocate(100 * MIB)  # line: weights
    allocate(3 * MIB, gpu=1)  # line: other
    allocate(900 * MIB, kind=CPU)
    for layers in (2, 5, 3):
        step(layers)


def small():
    wait_for_probe(c10, REPORT_BLOCK)
    allocate(1024 * MIB)  # line: large
    for _ in range(8192):
        allocate(96 << 10)  # line: many
        allocate(32 << 10)  # line: fewer


def errors():
    wait_for_probe(c10, REPORT_OUT_OF_MEMORY)
    allocate(3000 * MIB)  # line: cache
    for size in (4000, 2000):
        fail(size * MIB)  # line: caught
    block = allocate(1000 * MIB)  # line: batch
    fail(500 * MIB)  # line: fatal
    free(*block)
    print("blocks are probed:", is_probed(c10, REPORT_BLOCK))


def late():
    early = [allocate(50 * MIB), allocate(7 * MIB)]
    print("ready", flush=True)
    wait_for_probe(c10, REPORT_BLOCK)
    free(*early[1])
    allocate(30 * MIB)  # line: late


def missed():
    wait_for_probe(c10, REPORT_BLOCK)
    allocate(40 * MIB)
    allocate(10 * MIB)
    allocated[0, CUDA] -= 40 * MIB
    allocate(60 * MIB)  # line: after


def paused():
    wait_for_probe(c10, REPORT_BLOCK)
    allocate(10 * MIB)
    print("ready", flush=True)
    input()
    print(os.getpid(), flush=True)
    wait_for_probe(c10, REPORT_BLOCK, present=False)
    allocate(20 * MIB)
    print("unprobed", flush=True)
    wait_for_probe(c10, REPORT_BLOCK)
    allocate(40 * MIB)  # line: resumed


def forged():
    wait_for_probe(c10, REPORT_BLOCK)
    call(REPORT_BLOCK, 1, -(1 << 63), -1, -1, CUDA)
    allocate(2 * MIB)


assert cuda.cuInit(0) == 0
globals()[sys.argv[2]]()
