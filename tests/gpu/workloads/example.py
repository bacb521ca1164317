"""A few steps of training, with named phases and a CUDA graph: the example recording."""

import torch
from model import build, capture
from torch.cuda import nvtx


def load_batch(shape):
    return torch.randn(shape, dtype=torch.bfloat16).cuda()


def train_step(model, optimizer, shape):
    with nvtx.range("load"):
        batch = load_batch(shape)
    with nvtx.range("forward"):
        loss = model(batch).float().square().mean()
    with nvtx.range("backward"):
        loss.backward()
    with nvtx.range("update"):
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


@torch.no_grad()
def evaluate(model, inputs):
    graph, output = capture(lambda: model(inputs))
    with nvtx.range("evaluate"):
        for _ in range(10):
            graph.replay()
        return output.float().square().mean().item()


def main():
    model, inputs = build(width=1024, layers=2, batch=8, length=256)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for _ in range(10):
        with nvtx.range("step"):
            train_step(model, optimizer, inputs.shape)
    print(f"loss {evaluate(model, inputs):.3f}")


main()
