"""The ranges that scopes have pushed on each thread's NVTX stack.

NVTX can pop only the calling thread's newest range. A `with` block around a `yield` or an `await`
can end in another order, or on another thread. So a range is first marked as closed, and its own
thread then pops down to it, and pushes again the ranges that are still open.
"""

import contextlib
import os
import threading
import weakref
from typing import Any

from . import _shim


class Range:
    __slots__ = ("is_closed", "name", "task")

    def __init__(self, name: str) -> None:
        self.name = name.encode(errors="backslashreplace")
        self.is_closed = False
        self.task: weakref.ref[Any] | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack: list[Range] = []


_thread = _Thread()


def push(*ranges: Range) -> None:
    _pop_closed()
    _push_open(list(ranges))


def close(ranges: list[Range]) -> None:
    """Takes one range from the list and closes it: this thread's newest, or else the last."""
    own = [each for each in _thread.stack if each in ranges]
    # Another thread may have taken it meanwhile.
    with contextlib.suppress(IndexError, ValueError):
        chosen = (own or ranges)[-1]
        chosen.is_closed = True
        ranges.remove(chosen)
    _pop_closed()


def oldest_of(task: object) -> Range | None:
    return next((each for each in _thread.stack if each.task and each.task() is task), None)


def pop_from(first: Range) -> list[Range]:
    """Pops a range and all that came after it, and returns those, oldest first."""
    stack, popped = _thread.stack, []
    while first in stack:
        popped.append(stack.pop())
        _shim.pop()
    return popped[::-1]


def _pop_closed() -> None:
    for each in _thread.stack:
        if each.is_closed:
            _push_open(pop_from(each))
            return


def _push_open(ranges: list[Range]) -> None:
    for each in ranges:
        if not each.is_closed:
            _thread.stack.append(each)
            _shim.push(each.name)


# The shim forgets a forked child's ranges too.
os.register_at_fork(after_in_child=lambda: _thread.stack.clear())
