"""Runs matrix operators of known sizes, each from a function of its own.

It tells each function's FLOPs, and the time that CUDA's events measure for its calls.
"""

import torch
from facts import tell
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

CALLS = 20
N = 4096


def tensor(*sizes, dtype=torch.bfloat16):
    return torch.randn(*sizes, device="cuda", dtype=dtype)


half, single = tensor(N, N), tensor(N, N, dtype=torch.float32)
batch, bias, out = tensor(8, 1024, 2048), tensor(N), tensor(N, N)
query = tensor(4, 16, 2048, 64).requires_grad_()
image, weight = tensor(32, 64, 56, 56).requires_grad_(), tensor(128, 64, 3, 3).requires_grad_()


def bfloat16():
    torch.mm(half, half)


def float32():
    torch.mm(single, single)


def tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.mm(single, single)
    torch.backends.cuda.matmul.allow_tf32 = False


def autocast():
    with torch.autocast("cuda", dtype=torch.float16):
        torch.mm(single, single)


def with_out():
    torch.addmm(bias, half, half, out=out)


def batched():
    torch.baddbmm(torch.bmm(batch, batch.mT), batch, batch.mT)


def captured():
    torch.mm(half, half)


def attend(backend):
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(query, query, query, is_causal=True).sum()


def flash():
    attend(SDPBackend.FLASH_ATTENTION).backward()


def efficient():
    attend(SDPBackend.EFFICIENT_ATTENTION).backward()


def cudnn():
    attend(SDPBackend.CUDNN_ATTENTION).backward()


def convolution():
    functional.conv2d(image, weight, stride=2, padding=1).sum().backward()


def run(function):
    """Calls it CALLS times, and returns the nanoseconds that all but the first call took."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    function()
    # All calls are queued behind this, so that the events time no wait for a launch.
    torch.cuda._sleep(100_000_000)
    start.record()
    for _ in range(CALLS - 1):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e6


square, attention = 2 * N**3, 2 * 4 * 16 * 2048**2 * 64
flops = dict.fromkeys([bfloat16, float32, tf32, autocast, with_out], square)
flops |= dict.fromkeys([flash, efficient, cudnn], attention * 7 // 2)
flops |= {batched: 2 * 2 * 8 * 1024**2 * 2048, convolution: 3 * 2 * 32 * 28 * 28 * weight.numel()}
cases = {
    function.__name__: {"flops": CALLS * count, "rate": (CALLS - 1) * count * 1e9 / run(function)}
    for function, count in flops.items()
}
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured()
cases["captured"] = {
    "flops": CALLS * square,
    "rate": (CALLS - 1) * square * 1e9 / run(graph.replay),
}
tell(cases=cases)
