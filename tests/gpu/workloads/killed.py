"""A child launches kernels for some seconds and never waits for them. It is then killed."""

import multiprocessing
import os
import signal
import sys
import time

import torch
from facts import tell


def work(seconds):
    x = torch.zeros(1, device="cuda")
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        x.add_(1)
    last_ns.value = time.time_ns()
    os.kill(os.getpid(), signal.SIGKILL)


last_ns, killed = multiprocessing.RawValue("q"), {}
for seconds in sys.argv[1:]:
    child = multiprocessing.get_context("fork").Process(target=work, args=[float(seconds)])
    child.start()
    child.join()
    killed[str(child.pid)] = last_ns.value
tell(**killed)
