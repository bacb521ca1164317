"""Trains a model under torch.compile."""

import torch
from facts import tell, time_range
from model import build

STEPS = 20


def step(model, inputs):
    model.zero_grad()
    loss = model(inputs).float().square().mean()
    loss.backward()
    return loss.item()


def main():
    model, inputs = build(width=256, layers=1, batch=8, length=128)
    expected = step(model, inputs)
    model = torch.compile(model)
    for _ in range(2):
        step(model, inputs)
    with time_range(torch.cuda.synchronize) as steady:
        for _ in range(STEPS):
            loss = step(model, inputs)
    tell(steps=STEPS, steady=steady, correct=abs(loss / expected - 1) < 0.05)


if __name__ == "__main__":
    main()
