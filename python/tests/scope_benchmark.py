"""Measures what a scope costs when nothing records. The package must be installed."""

import contextlib
import importlib
import sys
import timeit

from gpufl_profiler import _shim, scope

TARGET_NS = 1000
CALLS, RUNS = 2000, 500


def plain() -> None:
    pass


def nanoseconds(statement: str) -> float:
    """The least of many short runs, which other work on the machine hardly changes."""
    names = {"scope": scope, "plain": plain, "decorated": scope("name")(plain)}
    return min(timeit.repeat(statement, globals=names, number=CALLS, repeat=RUNS)) / CALLS * 1e9


def measure(state: str) -> float:
    block = nanoseconds("with scope('name'): pass")
    decorator = nanoseconds("decorated()") - nanoseconds("plain()")
    print(f"{state}: {block:.0f} ns for a block, and {decorator:.0f} ns for a decorated call")
    return max(block, decorator)


if __name__ == "__main__":
    # With PyTorch imported, a scope also asks whether it is being compiled.
    with contextlib.suppress(ImportError):
        importlib.import_module("torch")
    without = measure("With no shim")
    _shim.prepare()
    if max(without, measure("With the shim loaded")) >= TARGET_NS:
        sys.exit(f"a scope must cost less than {TARGET_NS} ns")
