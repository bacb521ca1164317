"""One of three ranks that use fake_nccl.c: ranks.py LIBRARY RANK late|hangs. Rank 1 is at fault."""

import ctypes
import sys

import driver

nccl, rank = ctypes.CDLL(sys.argv[1]), int(sys.argv[2])
nccl.ncclCommInitRankConfig.restype = ctypes.c_void_p
world = ctypes.c_void_p(nccl.ncclCommInitRankConfig(3, ctypes.c_uint64(0xABC), rank, 1))
MILLISECOND = 10**6
DELAY = 10 * MILLISECOND


def lasting(kernel, ns):
    *arguments, _, _ = driver._arguments(kernel)
    return *arguments, ctypes.pointer(ctypes.pointer(ctypes.c_uint64(ns))), None


def all_reduce(wait_ns):
    nccl.fake_nccl_wait(ctypes.c_uint64(wait_ns))
    nccl.ncclAllReduce(ctypes.c_size_t(MILLISECOND), 0, world, None)
    assert driver.cuda.cuCtxSynchronize() == 0  # line: waits


def read_batch():
    sys.stdin.readline()  # line: stuck


def late():
    for _ in range(20):
        driver.cuda.cuLaunchKernel(*lasting("gemm", 5 * MILLISECOND))
        lookup_ns = MILLISECOND + (DELAY if rank == 1 else 0)
        driver.cuda.cuLaunchKernel(*lasting("embedding", lookup_ns))  # line: delay
        all_reduce(0 if rank == 1 else DELAY)


def hangs():
    for _ in range(5):
        all_reduce(0)
    print("ready", flush=True)
    if rank == 1:
        read_batch()
    all_reduce(3600_000 * MILLISECOND)


{"late": late, "hangs": hangs}[sys.argv[3]]()
