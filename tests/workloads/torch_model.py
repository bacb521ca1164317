"""Trains a small model with real PyTorch, on the CPU. Run it with blas.c preloaded.

The first argument is a way to run each step. Each line of input then runs ten steps.
"""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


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
        self.reentrant = {"reentrant": True, "checkpointed": False}.get(sys.argv[1])
        self.head = nn.Parameter(torch.ones(8, 2))

    def forward(self, x):
        for layer in self.layers:
            if self.reentrant is None:
                x = layer(x)
            else:
                x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x @ self.head  # line: head


def plain(model, x):
    loss = model(x).sum()
    loss.backward()  # line: backward


def threaded(model, x):
    """The backward pass is on another thread, as for a GPU."""
    with ThreadPoolExecutor(1) as pool:
        loss = pool.submit(model, x).result().sum()
    loss.backward()


def silent(model, x):
    """A node that launches nothing going forward, and a product going backward."""
    x = x @ torch.ones(8, 8)
    x = x.view(4, 8)
    x.register_hook(lambda gradient: gradient @ torch.ones(8, 1) + gradient)
    (x @ torch.ones(8, 8)).sum().backward()


torch.set_num_threads(1)
step = globals().get(sys.argv[1], plain)
model, batch = Net(), torch.ones(4, 8, requires_grad=True)
if sys.argv[1] == "deep":
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3000)))
if sys.argv[1] == "wrapped":
    model = nn.DataParallel(model)
if sys.argv[1] == "compiled":
    model = torch.compile(model)
print("ready", flush=True)
for _ in sys.stdin:
    for _ in range(10):
        step(model, batch)
    assert ctypes.CDLL("libcuda.so.1").cuCtxSynchronize() == 0
    print("ok", flush=True)
