"""Runs the benchmark's workloads on request: bench_worker.py FOLDER CORES WORKLOAD...

It answers each line of input between two steps. `run WORKLOAD` takes steps until `stop`, which
gives their times, and `take WORKLOAD` does both for one short turn. `alternate WORKLOAD TURNS OWN
OTHER` takes turns with another worker: it waits for a byte from one FIFO, and passes it to the
other. `set TOOL` switches on a tool in the process, and `set off` gives what it saw.
"""

import ctypes
import fcntl
import gc
import os
import select
import sys
import time

from facts import tell

FLOOR_LEVELS = {"off": 0, "callbacks": 1, "floor": 2}
LOOP_LAUNCHES = {"launch_loop": 4000, "short_loop": 250}
TURN_NS = 80_000_000
# Its steps need gigabytes, which many workers cannot all hold at once.
HUNGRY = "gpu_bound"
folder, cores, *names = sys.argv[1:]


def launch_loop(launches):
    loops = ctypes.CDLL(f"{folder}/loops.so")
    loops.prepare()
    return lambda: loops.launch_loop(launches)


def build(name):
    if name in LOOP_LAUNCHES:
        return launch_loop(LOOP_LAUNCHES[name])
    import bench_models

    return getattr(bench_models, name)()


def timed(step):
    start = time.time_ns()
    step()
    return start, time.time_ns()


def release(name):
    if name == HUNGRY:
        sys.modules["torch"].cuda.empty_cache()


def warm_up(name):
    with open(f"{folder}/{name}.lock", "w") as lock:
        if name == HUNGRY:
            fcntl.flock(lock, fcntl.LOCK_EX)
        step = build(name)
        for _ in range(3):
            step()
        release(name)
    return step


def take_turn(name, step):
    steps = [timed(step), timed(step)]
    while name != "short_loop" and steps[-1][1] - steps[1][0] < TURN_NS:
        steps.append(timed(step))
    release(name)
    return steps


def alternate(name, step, count, own, other):
    with open(own, "r+b", buffering=0) as before, open(other, "r+b", buffering=0) as after:
        for _ in range(count):
            baton = before.read(1)
            yield take_turn(name, step)
            after.write(baton)


def start_floor(level):
    floor = ctypes.CDLL(f"{folder}/floor.so")
    sums = [ctypes.c_uint64.in_dll(floor, name) for name in ("floor_kernels", "floor_ns")]
    for total in sums:
        total.value = 0
    assert floor.floor_set(FLOOR_LEVELS[level]) == 0

    def stop():
        assert floor.floor_set(0) == 0
        return [total.value for total in sums]

    return stop


def start_profiler():
    import torch

    profiler = torch.profiler.profile(with_stack=True)
    profiler.start()

    def stop():
        profiler.stop()
        durations = [
            event.duration_ns()
            for event in profiler.profiler.kineto_results.events()
            if event.device_type() == torch.autograd.DeviceType.CUDA
            and not event.is_user_annotation()
            and not event.name().startswith(("Memcpy", "Memset"))
        ]
        return len(durations), sum(durations)

    return stop


def main():
    os.sched_setaffinity(0, range(os.cpu_count()))
    workloads, broken = {}, {}
    # The others load the libraries first, outside its lock.
    for name in sorted(names, key=lambda name: name == HUNGRY):
        try:
            workloads[name] = warm_up(name)
        except Exception as error:
            broken[name] = repr(error)
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), map(int, cores.split(",")))
    gc.freeze()
    tell(broken=broken)
    step, steps, stop_tool, first = None, [], None, 0
    while True:
        if step and not select.select([0], [], [], 0)[0]:
            steps.append(timed(step))
            continue
        match os.read(0, 1000).decode().split():
            case ["run", name]:
                step, steps = workloads[name], []
                tell(running=name)
            case ["stop"]:
                step = None
                release(name)
                tell(steps=steps)
            case ["take", name]:
                tell(steps=take_turn(name, workloads[name]))
            case ["alternate", name, count, own, other]:
                tell(turns=list(alternate(name, workloads[name], int(count), own, other)))
            case ["set", "off"]:
                kernels, ns = stop_tool()
                tell(kernels=kernels, ns=ns, steps=len(steps) - first)
            case ["set", tool]:
                stop_tool = start_profiler() if tool == "torch.profiler" else start_floor(tool)
                first = len(steps)
                tell(on=tool)
            case _:
                return


main()
