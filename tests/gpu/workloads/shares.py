"""Two functions share one kernel 3 to 1: first eagerly, then in a CUDA graph."""

import torch
from facts import tell
from model import capture
from torch_tools import timed_window

ROUNDS = 100


def three_parts(x):
    for _ in range(3):
        x.neg_()


def one_part(x):
    x.neg_()


def both(x):
    three_parts(x)
    one_part(x)


def main():
    # 1.5 GiB: far beyond any cache, and long enough to dwarf the gaps between kernels.
    x = torch.ones(3 << 27, device="cuda")
    graph, _ = capture(lambda: both(x))
    graph.replay()
    with timed_window() as eager:
        for _ in range(ROUNDS):
            both(x)
    with timed_window() as replayed:
        for _ in range(ROUNDS):
            graph.replay()
    tell(rounds=ROUNDS, eager=eager, graph=replayed)


main()
