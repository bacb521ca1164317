"""A job that runs until its input closes, for profilers to come and go.

It repeats one piece of work, named by its argument, and notes each distinct result. A line of input
asks for a burst of launches that a check can count.
"""

import select
import sys
import time

import torch
from facts import tell
from model import build, capture
from torch_tools import digest

BURST = 500


def training():
    model, inputs = build(width=256, layers=2, batch=4, length=64)

    def train_step():
        model.zero_grad()
        loss = model(inputs).float().square().mean()
        loss.backward()
        time.sleep(0.02)
        return loss

    return train_step


def replaying():
    model, inputs = build(width=512, layers=4, batch=1, length=16)
    with torch.no_grad():
        graph, output = capture(lambda: model(inputs))

    def replay_step():
        # A replay that did nothing would otherwise leave the last result in place.
        output.zero_()
        graph.replay()
        time.sleep(0.002)
        return output

    return replay_step


def steady_load():
    x = torch.ones(1 << 28, device="cuda")

    def load_step():
        for _ in range(100):
            x.neg_()
        return x[:1]

    return load_step


def burst(x):
    for _ in range(BURST):
        x.neg_()
        # Slow enough that an agent on a budget has no reason to thin.
        time.sleep(0.001)
    torch.cuda.synchronize()


def main():
    work = {"train": training, "replay": replaying, "load": steady_load}[sys.argv[1]]()
    scratch = torch.ones(1024, device="cuda").neg_()
    results, rounds = {digest(work())}, 1
    tell(ready=True)
    while True:
        results.add(digest(work()))
        rounds += 1
        if select.select([sys.stdin], [], [], 0)[0]:
            if not sys.stdin.readline():
                break
            burst(scratch)
            tell(burst=BURST)
    tell(results=sorted(results), rounds=rounds)


main()
