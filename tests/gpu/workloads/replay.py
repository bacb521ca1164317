"""Captures a transformer's forward pass in a CUDA graph, and replays it."""

import torch
from facts import time_range
from model import build, capture
from torch_tools import digest, run

REPLAYS = 200


def replay_many(graph):
    for _ in range(REPLAYS):
        graph.replay()


@torch.no_grad()
def main():
    model, inputs = build(width=512, layers=6, batch=1, length=16)
    graph, output = capture(lambda: model(inputs))
    with time_range(torch.cuda.synchronize) as replaying:
        replay_many(graph)
    return {"result": digest(output), "replays": REPLAYS, "replaying": replaying}


if __name__ == "__main__":
    run(main)
