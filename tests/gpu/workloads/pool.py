"""A pool's worker launches kernels in a started range, and is killed as the pool closes."""

import multiprocessing

import torch
from facts import tell

LAUNCHES = 1000


def work(launches):
    x = torch.zeros(1, device="cuda")
    for _ in range(launches // 10):
        step = torch.cuda.nvtx.range_start("step")
        for _ in range(10):
            x.add_(1)
        torch.cuda.nvtx.range_end(step)
    return x.item()


with multiprocessing.get_context("fork").Pool(1) as pool:
    tell(launches=pool.map(work, [LAUNCHES])[0])
