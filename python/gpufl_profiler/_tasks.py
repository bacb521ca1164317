"""Closes the ranges of an asyncio task while it waits, so that they cover no other task.

Only from Python 3.12 on can a coroutine be watched without slowing all other code.
"""

import functools
import sys
import weakref
from typing import Any

from . import _ranges

_monitoring: Any = getattr(sys, "monitoring", None)
# The other ids are meant for debuggers, coverage, profilers and optimizers.
_FREE_TOOLS = (4, 3)

_waiting: weakref.WeakKeyDictionary[Any, list[_ranges.Range]] = weakref.WeakKeyDictionary()


def follow(opened: _ranges.Range) -> None:
    """Gives the range to the task that is running, if one is."""
    task = _current_task()
    code = getattr(task and task.get_coro(), "cr_code", None)
    if code is not None and (tool := _tool()) is not None:
        opened.task = id(task)
        events = _monitoring.events
        _monitoring.set_local_events(tool, code, events.PY_YIELD | events.PY_RESUME)


def _current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    return asyncio.current_task() if asyncio and asyncio._get_running_loop() else None


@functools.cache
def _tool() -> int | None:
    for tool in _FREE_TOOLS if _monitoring else ():
        if _monitoring.get_tool(tool) is None:
            _monitoring.use_tool_id(tool, "gpufl")
            _monitoring.register_callback(tool, _monitoring.events.PY_YIELD, _suspend)
            _monitoring.register_callback(tool, _monitoring.events.PY_RESUME, _resume)
            return tool
    return None


def _suspend(*event: object) -> None:
    task = _current_task()
    if first := _ranges.oldest_of(id(task)):
        _waiting.setdefault(task, []).extend(_ranges.pop_from(first))


def _resume(*event: object) -> None:
    if task := _current_task():
        _ranges.push(*_waiting.pop(task, ()))
