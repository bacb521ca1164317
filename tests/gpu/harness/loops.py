"""Builds the C workloads that need only gcc and libcuda."""

import os
from collections.abc import Sequence
from pathlib import Path

from harness.context import WORKLOADS, Context
from harness.job import Command


def build(
    context: Context, source: str, name: str, uses_cuda: bool = True, options: Sequence[str] = ()
) -> Path:
    """A name that ends in .so gives a library."""
    output = context.folder / name
    if not output.exists():
        folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
        flags = ["-O2", "-g", "-pthread", *options, *(f"-L{folder}" for folder in folders)]
        flags += ["-shared", "-fPIC"] if name.endswith(".so") else []
        libraries = ["-l:libcuda.so.1", "-ldl"] if uses_cuda else []
        context.output(f"gcc-{name}", ["gcc", *flags, WORKLOADS / source, "-o", output, *libraries])
    return output


def command(context: Context, threads: str, kernels: int, rate: int, stacks: int = 1) -> Command:
    """Runs `kernels` on each thread, for each line of input. bench_loops.c says more."""
    return [build(context, "bench_loops.c", "loops"), threads, *map(str, (kernels, rate, stacks))]


def crash_report(context: Context) -> dict[str, str]:
    """The environment in which a job that crashes writes its stack to its standard error."""
    return {"LD_PRELOAD": str(build(context, "crash_report.c", "crash.so", uses_cuda=False))}
