#!/usr/bin/env python3
"""Measures what gpufl costs. docs/performance.md gives the method.

Run it as root, on an idle machine, with a Python that has pyarrow. The `gpu` part also needs
PyTorch and Transformers. The `cpu` part runs on whichever libcuda the loader finds.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmark import cpu, gpu
from check import describe_machine
from harness.context import Context
from harness.job import Facts
from harness.result import Result


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals and value):
        raise argparse.ArgumentTypeError(f"{text!r} lacks a name, an = or a value")
    return key, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", choices=["cpu", "gpu"])
    add("--gpufl", required=True, metavar="PATH", help="the binary to measure")
    add("--out", type=Path, metavar="DIR", help="keep the figures and logs in DIR")
    add("--seconds", type=float, default=3, help="cpu: the length of each load (default: 3)")
    add("--workloads", nargs="+", choices=gpu.WORKLOADS, default=gpu.USUAL_WORKLOADS)
    add("--tools", nargs="+", choices=gpu.TOOLS, default=gpu.TOOLS)
    add("--pairs", type=int, default=30, help="gpu: slices with each tool (default: 30)")
    add("--pairs-for", nargs="+", type=pair, default=[], metavar="WORKLOAD=PAIRS")
    add(
        "--processes",
        type=int,
        default=8,
        help="gpu: how many take turns with the idle shim, and as many with none (default: 8)",
    )
    add("--cores", type=int, default=4, help="gpu: how many the jobs share (default: 4)")
    add(
        "--agent-seconds",
        type=int,
        default=60,
        help="gpu: how long the agent runs unbroken on each workload (default: 60)",
    )
    add("--agent-seconds-for", nargs="+", type=pair, default=[], metavar="WORKLOAD=SECONDS")
    add("--peer", action="append", type=pair, default=[], metavar="NAME=LIBRARY")
    add("--time-limit", type=float, default=3600, metavar="SECONDS")
    arguments = parser.parse_args()
    if not shutil.which(arguments.gpufl):
        parser.error(f"{arguments.gpufl} is not a program; build it with `cargo build --release`")
    if os.geteuid() != 0:
        parser.error(f"eBPF needs root: run `sudo {sys.executable} {' '.join(sys.argv)}`")
    if min(arguments.processes, arguments.cores) < 1:
        parser.error("--processes and --cores must be at least 1")
    for workload, number in [*arguments.pairs_for, *arguments.agent_seconds_for]:
        if workload not in gpu.WORKLOADS or not number.isdigit():
            parser.error(f"{workload}={number} is not one of {gpu.WORKLOADS} and a whole number")
    for _, library in arguments.peer:
        if not Path(library).is_file():
            parser.error(f"the peer's library {library} is not a file")
    return arguments


def table(rows: Sequence[Facts]) -> str:
    columns = [key for key in dict.fromkeys(key for row in rows for key in row) if key != "ratios"]
    cells = [[str(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join(
        f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *cells]
    )


def attempt(stage: Callable[[], object]) -> bool:
    started = time.monotonic()
    try:
        stage()
    except Exception:
        traceback.print_exc(limit=-2)
        return False
    print(f"({time.monotonic() - started:.0f} s)", flush=True)
    return True


def run_gpu(context: Context, arguments: argparse.Namespace) -> tuple[list[list[Facts]], bool]:
    # Jobs get the last cores, and the tools' own processes the rest.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[: -arguments.cores] or cores)
    options = gpu.Options(
        arguments.workloads,
        arguments.tools,
        dict.fromkeys(gpu.WORKLOADS, arguments.pairs)
        | {workload: int(pairs) for workload, pairs in arguments.pairs_for},
        arguments.processes,
        cores[-arguments.cores :],
        {name: Path(library).resolve() for name, library in arguments.peer},
        dict.fromkeys(gpu.WORKLOADS, arguments.agent_seconds)
        | {workload: int(seconds) for workload, seconds in arguments.agent_seconds_for},
    )
    bench = gpu.Bench(context, options)
    passed = [attempt(stage) for stage in bench.stages()]
    tables = [bench.rows, list(bench.shares()), bench.accuracy, bench.usage, bench.whole_costs()]
    return tables, all(passed)


def main() -> int:
    arguments = parse_arguments()
    machine = describe_machine()
    print(machine, flush=True)
    with tempfile.TemporaryDirectory(prefix="gpufl-bench-") as folder:
        gpufl = Path(shutil.which(arguments.gpufl) or "").resolve()
        deadline = time.monotonic() + arguments.time_limit
        context = Context(Result("bench"), gpufl, Path(folder), deadline)
        try:
            if arguments.part == "gpu":
                tables, passed = run_gpu(context, arguments)
            else:
                rows = [cpu.measure(context, load, arguments.seconds) for load in cpu.LOADS]
                tables, passed = [rows], True
        finally:
            context.kill_jobs()
        if arguments.out:
            arguments.out.mkdir(parents=True, exist_ok=True)
            logs = sorted([*Path(folder).glob("*.err"), *Path(folder).glob("*.txt")])
            kept = {
                "machine": machine,
                "tables": tables,
                "logs": {log.name: log.read_text(errors="replace")[:60_000] for log in logs},
            }
            (arguments.out / f"bench-{arguments.part}.json").write_text(json.dumps(kept, indent=1))
    print(*map(table, filter(None, tables)), sep="\n\n")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
