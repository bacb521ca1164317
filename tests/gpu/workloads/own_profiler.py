"""Starts torch.profiler twice in the middle of a job."""

import torch
from facts import tell
from guest import ROUNDS, take_turns
from torch_tools import profiled

LAUNCHES = 100


def launch_many():
    for _ in range(LAUNCHES):
        values.add_(1)


def count_under_profiler():
    with profiled() as kernels:
        launch_many()
    return kernels.total()


values = torch.zeros(1 << 16, device="cuda")
facts = take_turns(launch_many, torch.cuda.synchronize, count_under_profiler)
tell(**facts, launches=LAUNCHES, correct=bool((values.cpu() == ROUNDS * LAUNCHES).all()))
