"""Children keep the GPU busy in the way that argv[1] names. Each is killed after its seconds."""

import multiprocessing
import sys
import time

import torch
from facts import tell

CYCLES_A_MS = 1_800_000


def light(count):
    for _ in range(count):
        torch.cuda._sleep(1)


def heavy(count, ms):
    for _ in range(count):
        torch.cuda._sleep(ms * CYCLES_A_MS)


def launch_bound():
    light(100)


def far_ahead():
    heavy(100, ms=8)


def steps():
    light(1000)
    heavy(60, ms=5)
    light(500)
    torch.cuda.synchronize()


def replays():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        light(50)
        heavy(10, ms=1)
    while True:
        graph.replay()


def work(ready):
    light(1)
    ready.set()
    while True:
        globals()[sys.argv[1]]()


processes, killed = multiprocessing.get_context("fork"), {}
for seconds in sys.argv[2:]:
    ready = processes.Event()
    child = processes.Process(target=work, args=[ready])
    child.start()
    ready.wait()
    time.sleep(float(seconds))
    killed[str(child.pid)] = time.time_ns()
    child.kill()
    child.join()
tell(**killed)
