"""Trains a model of two stages, one three times as wide as the other: two_stages.py HOW

HOW is `eager`, `graph` or `compiled`.
"""

import sys

import torch
from facts import tell, time_range
from torch import nn

STEPS = 50


class Stage(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(2048, width), nn.Linear(width, 2048)

    def forward(self, x):
        hidden = self.up(x)
        hidden = nn.functional.gelu(hidden)
        return self.down(hidden)


def step():
    model(batch).float().square().mean().backward()


model = nn.Sequential(Stage(2048), Stage(6144)).cuda().bfloat16()
batch = torch.randn(4096, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True)
if sys.argv[1] == "compiled":
    model = torch.compile(model)
with torch.cuda.stream(torch.cuda.Stream()):
    for _ in range(3):
        step()
torch.cuda.synchronize()
run = step
if sys.argv[1] == "graph":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    run = graph.replay
with time_range(torch.cuda.synchronize) as steady:
    for _ in range(STEPS):
        run()
tell(steps=STEPS, steady=steady)
