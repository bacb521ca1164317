"""Measurements that PyTorch makes by itself, to compare with gpufl's."""

import hashlib
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from facts import tell, time_range


@contextmanager
def timed_window():
    """A time range that also gets `event_ns`, the block's duration by CUDA events."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with time_range(torch.cuda.synchronize) as span:
        start.record()
        yield span
        end.record()
    span["event_ns"] = start.elapsed_time(end) * 1e6


@contextmanager
def profiled():
    """Yields a Counter that gets the names of the kernels that torch.profiler saw."""
    kernels = Counter()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        # The profiler drops records that its clock places outside the session.
        time.sleep(0.1)
        yield kernels
        torch.cuda.synchronize()
        time.sleep(0.1)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text(errors="replace"))["traceEvents"]
    kernels.update(event["name"] for event in events if event.get("cat") == "kernel")


def run(main):
    """Tells the facts that `main` returns. With --count, torch.profiler counts its kernels."""
    if "--count" in sys.argv:
        with profiled() as kernels:
            facts = main()
        tell(**facts, kernels=kernels)
    else:
        tell(**main())


def digest(tensor):
    """A hash of every bit of a tensor."""
    return hashlib.sha256(tensor.detach().cpu().float().numpy().tobytes()).hexdigest()[:16]
