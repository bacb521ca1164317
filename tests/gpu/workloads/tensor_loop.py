"""Times a launch-bound loop. One launch in five is a matrix product, and each allocates."""

import time

import torch
from facts import tell

ROUNDS, STEPS, LAUNCHES = 60, 500, 5

x = torch.ones(64, 64, device="cuda", dtype=torch.bfloat16)
times = []
for _ in range(ROUNDS):
    start = time.perf_counter_ns()
    for _ in range(STEPS):
        (x @ x).relu().neg().abs().sqrt()
    torch.cuda.synchronize()
    times.append((time.perf_counter_ns() - start) / STEPS / LAUNCHES)
tell(launch_ns=sorted(times)[ROUNDS // 10])
