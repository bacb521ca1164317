"""Starts torch.profiler in the middle of a job."""

import time

import torch
from facts import tell, window
from torch_tools import profiled

LAUNCHES = 100


def launch_many(x):
    for _ in range(LAUNCHES):
        x.neg_()


values = torch.ones(1 << 16, device="cuda")
with window(torch.cuda.synchronize) as before:
    launch_many(values)
with profiled() as kernels:
    launch_many(values)
# Long enough for a profiler that wants CUPTI back to try.
time.sleep(0.5)
launch_many(values)
tell(
    launches=LAUNCHES,
    before=before,
    profiler_saw=kernels.total(),
    correct=bool((values.cpu() == (-1) ** (3 * LAUNCHES)).all()),
)
