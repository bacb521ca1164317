"""Launches known numbers of kernels inside nested NVTX ranges, and outside them."""

import torch
from facts import tell
from torch.cuda import nvtx

STEPS = 10


def launch(x, count):
    for _ in range(count):
        x.neg_()


values = torch.ones(1 << 16, device="cuda")
launch(values, 7)
epoch = nvtx.range_start("epoch")
for _ in range(STEPS):
    with nvtx.range("step"):
        with nvtx.range("forward"):
            launch(values, 3)
        with nvtx.range("update"):
            launch(values, 2)
        launch(values, 1)
    nvtx.mark("checkpoint")
nvtx.range_end(epoch)
torch.cuda.synchronize()
tell(steps=STEPS)
