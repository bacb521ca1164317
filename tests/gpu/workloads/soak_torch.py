"""Trains a convolutional network, and builds and replays graphs, while other threads copy.

It repeats that for some seconds, or until its folder has a file called `stop`. A wrong result
raises an error, and a round that hangs ends in SIGALRM.
"""

import faulthandler
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from facts import tell
from torch import nn

STEPS, REPLAYS, COPIERS = 10, 100, 2
HANG_SECONDS = 60


def network():
    layers = []
    for before, after in [(3, 32), (32, 64), (64, 64), (64, 128), (128, 128)]:
        convolution = nn.Conv2d(before, after, 3, stride=1 + (after > before), padding=1)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 8 * 8, 10)).cuda()


def train(model, start, images):
    """Begins from the same weights each time, and so must end with the same loss."""
    model.load_state_dict(start)
    parameters = list(model.train().parameters())
    for _ in range(STEPS):
        loss = (model(images.cuda()) - 1).square().mean()
        gradients = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            torch._foreach_add_(parameters, gradients, alpha=-1e-5)
    return loss.item()


@torch.no_grad()
def build_and_replay(model, image):
    expected, graph = model.eval()(image), torch.cuda.CUDAGraph()
    total = torch.zeros_like(expected)
    stream = torch.cuda.current_stream()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        total += model(image)
    for _ in range(REPLAYS):
        graph.replay()
    is_right = torch.allclose(total / REPLAYS, expected, rtol=1e-3, atol=1e-4)
    assert is_right, f"the replays gave {total / REPLAYS}, not {expected}"


class Copier:
    """It allocates nothing on the GPU while it runs, since another thread may be capturing."""

    def __init__(self):
        self.stream, self.done = torch.cuda.Stream(), torch.cuda.Event(blocking=True)
        self.sent = torch.zeros(1 << 14).pin_memory()
        self.first, self.second = (torch.empty(1 << 14, device="cuda") for _ in range(2))
        self.pinned, self.pageable = torch.empty(1 << 14).pin_memory(), torch.empty(1 << 14)

    def run(self, stop):
        with torch.cuda.stream(self.stream):
            while not stop.wait(0.001):
                self.sent += 1
                self.first.copy_(self.sent, non_blocking=True)
                self.second.zero_().copy_(self.first)
                self.pinned.copy_(self.second, non_blocking=True)
                self.done.record()
                self.done.synchronize()
                self.pageable.copy_(self.second)
                for received in (self.pinned, self.pageable):
                    assert torch.equal(received, self.sent), "a copy came back wrong"


def main(seconds):
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(HANG_SECONDS)
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)
    # A capture cannot use the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())
    model, images = network(), torch.randn(16, 3, 64, 64)
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    copiers = [Copier() for _ in range(COPIERS)]
    first, end = None, math.inf
    while time.monotonic() < end and not (first and os.path.exists("stop")):
        stop = threading.Event()
        with ThreadPoolExecutor(COPIERS) as pool:
            copying = [pool.submit(copier.run, stop) for copier in copiers]
            try:
                loss = train(model, start, images)
                build_and_replay(model, images[:1].cuda())
            finally:
                stop.set()
        for future in copying:
            future.result()
        # The first round loads the libraries, so the job's seconds count from its end.
        first, end = first or loss, min(end, time.monotonic() + seconds)
        assert math.isclose(loss, first, rel_tol=1e-4), f"the loss was {first}, and is now {loss}"
        signal.alarm(HANG_SECONDS)
    tell(result=first)
