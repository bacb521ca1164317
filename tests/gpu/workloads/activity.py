"""Keeps the tensor cores busy, then the memory, and then nothing. It tells when each lasted."""

import sys
import time

import torch
from facts import tell, time_range

SECONDS = 1.5


def main():
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    product, large = square @ square, torch.ones(1 << 28, device="cuda").neg_()
    phases = {
        "matmul": lambda: torch.mm(square, square, out=product),
        "elementwise": large.neg_,
        "idle": lambda: time.sleep(0.005),
    }
    tell(ready=True)
    sys.stdin.readline()
    spans = {}
    for name, work in phases.items():
        with time_range(torch.cuda.synchronize) as spans[name]:
            end = time.monotonic() + SECONDS
            while time.monotonic() < end:
                for _ in range(10):
                    work()
                torch.cuda.synchronize()
    tell(**spans)


main()
