"""Names a part of the program."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from . import _ranges, _resumable, _shim, _tasks

Function = TypeVar("Function", bound=Callable[..., Any])


class scope:
    """An NVTX range, as a context manager or a decorator. It does nothing unless gpufl records.

    A decorated generator or coroutine is in the range only while it runs, and not while it waits.
    """

    __slots__ = ("_name", "_open")

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError('scope takes a name, as in scope("forward")')
        self._name = name
        # One object may be entered again, by recursion or on other threads.
        self._open: list[_ranges.Range] = []

    def __enter__(self) -> None:
        if _shim.is_heard():
            opened = _ranges.Range(self._name)
            self._open.append(opened)
            _ranges.push(opened)
            _tasks.follow(opened)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._open:
            _ranges.close(self._open)

    def __call__(self, function: Function) -> Function:
        name = self._name
        wrapper: Callable[..., Any]
        if inspect.isgeneratorfunction(function):
            wrapper = _resumable.generator(name, function)
        elif inspect.iscoroutinefunction(function):
            wrapper = _resumable.coroutine(name, function)
        elif inspect.isasyncgenfunction(function):
            wrapper = _resumable.async_generator(name, function)
        else:

            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if not _shim.is_heard():
                    return function(*args, **kwargs)
                with scope(name):
                    return function(*args, **kwargs)

        return cast(Function, functools.wraps(function)(wrapper))
