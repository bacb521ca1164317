"""Launches a Triton kernel."""

import torch
import triton
import triton.language as tl
from facts import tell

LAUNCHES = 100


@triton.jit
def add_one(pointer, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(pointer + offsets, tl.load(pointer + offsets) + 1)


def launch_many(x):
    for _ in range(LAUNCHES):
        add_one[(x.numel() // 1024,)](x, block=1024)


values = torch.zeros(1 << 20, device="cuda")
launch_many(values)
tell(launches=LAUNCHES, correct=bool((values.cpu() == LAUNCHES).all()))
