"""Trains a small transformer, which is bound by launches, then a wide one, bound by the GPU."""

import time

import torch
from model import build
from torch_tools import digest, run, timed_window


class Trainer:
    def __init__(self, **shape):
        self.model, self.inputs = build(**shape)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def step(self):
        self.optimizer.zero_grad()
        loss = self.model(self.inputs).float().square().mean()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def train(self, steps):
        return torch.stack([self.step() for _ in range(steps)])


def main():
    small = Trainer(width=256, layers=6, batch=4, length=64)
    small.train(2)
    steps, start = 100, time.perf_counter()
    small_losses = digest(small.train(steps))
    step_ms = (time.perf_counter() - start) / steps * 1e3

    # Kernels this long keep the queue full, so events see little besides them.
    wide = Trainer(width=4096, layers=2, batch=16, length=512)
    wide.train(3).cpu()
    with timed_window() as gpu_bound:
        wide_losses = wide.train(20)
    result = [small_losses, digest(wide_losses)]
    return {"result": result, "small_step_ms": step_ms, "gpu_bound": gpu_bound}


if __name__ == "__main__":
    run(main)
