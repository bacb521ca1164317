"""Trains a small model, then runs out of memory, and says what PyTorch's allocator counted."""

import torch
from facts import tell
from torch import nn

MIB = 1 << 20


def make_cache():
    return torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")


def ask_for_too_much(size):
    try:
        torch.empty(size, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        return torch.cuda.memory_allocated()


cache = make_cache()
model = nn.Sequential(
    nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64 * 60 * 60, 10)
).cuda()
optimizer = torch.optim.Adam(model.parameters())
for batch in (32, 128, 64):
    optimizer.zero_grad()
    model(torch.randn(batch, 3, 64, 64, device="cuda")).sum().backward()
    optimizer.step()

too_much = 1 << 40
tell(
    asked=too_much,
    allocated_at_error=ask_for_too_much(too_much),
    peak=torch.cuda.max_memory_allocated(),
    cache=cache.numel(),
)
