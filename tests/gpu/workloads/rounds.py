"""Trains a transformer that is bound by the GPU, for argv[1] steps at each line of input."""

import sys
import time

import torch
from facts import tell
from model import build


def step(model, inputs):
    loss = model(inputs).float().square().mean()
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    with torch.no_grad():
        torch._foreach_add_(list(model.parameters()), gradients, alpha=-1e-2)
    return loss.detach()


def main():
    steps, trained = int(sys.argv[1]), None
    for _ in sys.stdin:
        # CUDA starts at the first line, so that several of these can wait their turn.
        trained = trained or build(width=2048, layers=2, batch=16, length=512)
        start = time.perf_counter()
        losses = torch.stack([step(*trained) for _ in range(steps)]).tolist()
        tell(losses=losses[:4], step_ms=(time.perf_counter() - start) / steps * 1e3)


main()
