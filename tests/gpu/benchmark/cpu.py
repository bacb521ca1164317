"""What the agent can take in, on any driver. The simulated one will do."""

import os
import signal
import time
from dataclasses import dataclass

from harness import loops
from harness.context import Context
from harness.job import Facts
from harness.recording import Recording

from benchmark import usage


@dataclass(frozen=True)
class Load:
    name: str
    threads: str
    kernels_a_second: int
    processes: int = 1
    stacks: int = 10
    length: int = 1
    """In units of the run's seconds."""


LOADS = [
    Load("graph kernels", "g", 1_000_000),
    Load("launches with stacks", "l", 200_000),
    Load("base", "l", 5_000, stacks=100),
    Load("10x processes", "l", 5_000, stacks=100, processes=10),
    Load("40x processes", "l", 5_000, stacks=100, processes=40),
    Load("10x distinct stacks", "l", 5_000, stacks=1000),
    Load("10x run time", "l", 5_000, stacks=100, length=10),
]


def measure(context: Context, load: Load, seconds: float) -> Facts:
    name = load.name.replace(" ", "-")
    kernels = int(load.kernels_a_second * load.length * seconds)
    command = loops.command(context, load.threads, kernels, load.kernels_a_second, load.stacks)
    jobs = [context.start_with_shim(f"{name}-{n}", command) for n in range(load.processes)]
    for job in jobs:
        job.next_facts()
    others = [word for job in jobs[1:] for word in ("--pid", str(job.pid))]
    agent = context.start_agent(jobs[0], *others, "--max-overhead", "off", name=name)
    # The shims take two polls to start.
    time.sleep(0.5)
    before = usage.cpu_seconds(agent.pid)
    for job in jobs:
        job.send("")
    done = [job.next_facts() for job in jobs]
    memory = usage.memory_bytes(agent.pid)
    for job in jobs:
        job.finish()
    # The last files are written as it stops, so that time counts too.
    os.kill(agent.pid, signal.SIGTERM)
    after = before
    while agent.running:
        try:
            after = usage.cpu_seconds(agent.pid)
        except OSError:
            break
        time.sleep(0.005)
    recording = Recording(context.store(name))
    stored = recording.table("kernels", ["weight"])
    sent, count = sum(facts["kernels"] for facts in done), stored.num_rows if stored else 0
    return {
        "load": load.name,
        "offered a second": round(sent / max(facts["seconds"] for facts in done)),
        "stored": f"{count / sent:.2%}",
        "CPU seconds": round(after - before, 2),
        "stored a CPU second": round(count / max(after - before, 0.01)),
        "memory, MB": round(memory / 1e6),
        "bytes a kernel": round(usage.bytes_per_kernel(recording), 1),
        "losses": recording.losses(),
    }
