"""Replays graphs for each line of input. Its argument names the function that makes them.

For `profile` it first replays them under torch.profiler. For `eager` it only launches kernels.
"""

import sys

import torch
from facts import tell
from torch import nn
from torch_tools import profiled


def callables(model, inputs):
    """The backward graph is replayed on autograd's thread."""
    graphed = torch.cuda.make_graphed_callables(model, (inputs,))
    return lambda: graphed(inputs).square().mean().backward()


def whole_step(model, inputs):
    """Autograd's thread adds to the capture."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(inputs).square().mean().backward()
    with torch.cuda.graph(graph, stream=stream):
        model(inputs).square().mean().backward()
    return graph.replay


@torch.no_grad()
def pieces(model, inputs):
    """One thread replays several graphs, as a server does."""
    model(inputs)
    graphs = [torch.cuda.CUDAGraph() for _ in model]
    for graph, layer in zip(graphs, model, strict=True):
        with torch.cuda.graph(graph):
            layer(inputs)
    return lambda: [graph.replay() for graph in graphs]


tell(ready=True)
sys.stdin.readline()
layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).cuda()
step = globals()[sys.argv[1]](layers, torch.randn(64, 64, device="cuda"))
tell(built=True)
for line in map(str.strip, sys.stdin):
    if line == "profile":
        with profiled():
            step()
    for _ in range(3):
        torch.ones(1, device="cuda") if line == "eager" else step()
    torch.cuda.synchronize()
    tell(steps=3)
