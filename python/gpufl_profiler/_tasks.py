"""Closes the ranges of an asyncio task while it waits, so that they cover no other task.

From Python 3.12 on, the task's coroutine is watched. Before, that would slow all other code, so the
loop's callbacks are wrapped.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from . import _ranges

_monitoring: Any = getattr(sys, "monitoring", None)
# The other ids are meant for debuggers, coverage and profilers.
_FREE_TOOLS = (4, 3, 5)

_waiting: weakref.WeakKeyDictionary[Any, list[_ranges.Range]] = weakref.WeakKeyDictionary()
_in_wrapped_step: set[object] = set()


class _StepEnd:
    """Closes a task's ranges at the end of a step that is not wrapped.

    It takes the place of the loop as a key in asyncio's table of running tasks, so it is freed when
    asyncio removes the task from there.
    """

    def __init__(self, task: Any) -> None:
        self._task = task

    @classmethod
    def watch(cls, task: Any) -> None:
        running, loop = sys.modules["asyncio"].tasks._current_tasks, task.get_loop()
        if any(key is loop for key in list(running)):
            running[cls(task)] = running.pop(loop)

    def __hash__(self) -> int:
        return hash(self._task.get_loop())

    def __eq__(self, other: object) -> bool:
        return other is self._task.get_loop()

    def __del__(self) -> None:
        # nest_asyncio also removes a task that runs a loop of its own.
        if not self._task.get_coro().cr_running:
            _suspend(self._task)


def follow(opened: _ranges.Range) -> None:
    """Gives the range to the task that is running, if one is."""
    task = _current_task()
    code = getattr(task and task.get_coro(), "cr_code", None)
    if code is None:
        return
    opened.task = weakref.ref(task)
    if (tool := _tool()) is not None:
        events = _monitoring.events
        _monitoring.set_local_events(tool, code, events.PY_YIELD | events.PY_RESUME)
        return
    if task not in _in_wrapped_step:
        _StepEnd.watch(task)
    if isinstance(task.get_loop(), sys.modules["asyncio"].BaseEventLoop):
        _wrap_handles()
    else:
        _wrap_calls(task.get_loop())


def _current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    return asyncio.current_task() if asyncio and asyncio._get_running_loop() else None


@functools.cache
def _tool() -> int | None:
    for tool in _FREE_TOOLS if _monitoring else ():
        if _monitoring.get_tool(tool) is None:
            events = _monitoring.events
            _monitoring.use_tool_id(tool, "gpufl")
            _monitoring.register_callback(
                tool, events.PY_YIELD, lambda *_: _suspend(_current_task())
            )
            _monitoring.register_callback(
                tool, events.PY_RESUME, lambda *_: _resume(_current_task())
            )
            return tool
    return None


@functools.cache
def _wrap_handles() -> None:
    handle = sys.modules["asyncio"].Handle
    run = handle._run
    handle._run = lambda self: _run_step(self._callback, run, self)


def _wrap_calls(loop: Any) -> None:
    """For a loop such as uvloop's."""
    if not isinstance(loop.call_soon, functools.partial):
        with contextlib.suppress(AttributeError):
            loop.call_soon = functools.partial(_call_soon, loop.call_soon)


def _call_soon(call_soon: Any, callback: Any, *args: Any, context: Any = None) -> Any:
    return call_soon(_run_step, callback, callback, *args, context=context)


def _run_step(callback: object, run: Callable[..., Any], *args: Any) -> Any:
    task = getattr(callback, "__self__", None)
    if not isinstance(task, sys.modules["asyncio"].Task):
        return run(*args)
    _resume(task)
    _in_wrapped_step.add(task)
    try:
        return run(*args)
    finally:
        _in_wrapped_step.discard(task)
        _suspend(task)


def _suspend(task: Any) -> None:
    if task and (first := _ranges.oldest_of(task)):
        _waiting.setdefault(task, []).extend(_ranges.pop_from(first))


def _resume(task: Any) -> None:
    if task and task in _waiting:
        _ranges.push(*_waiting.pop(task))
