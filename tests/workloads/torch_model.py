"""Trains a small model with real PyTorch, on the CPU. Run it with blas.c preloaded.

The first argument is a way to run each step. Each line of input then runs ten steps.
"""

import ctypes
import sys

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(8, width, bias=False)
        self.down = nn.Linear(width, 8, bias=False)

    def forward(self, x):
        hidden = self.up(x)  # line: up
        return self.down(hidden)  # line: down


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(16), Block(32)])
        self.head = nn.Parameter(torch.ones(8, 2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x @ self.head  # line: head


def plain(model, x):
    loss = model(x).sum()
    loss.backward()  # line: backward


torch.set_num_threads(1)
step = globals()[sys.argv[1]]
model, batch = Net(), torch.ones(4, 8, requires_grad=True)
print("ready", flush=True)
for _ in sys.stdin:
    for _ in range(10):
        step(model, batch)
    assert ctypes.CDLL("libcuda.so.1").cuCtxSynchronize() == 0
    print("ok", flush=True)
