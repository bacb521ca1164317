"""Wraps generators and coroutines, so that their ranges are open only while they run."""

import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from . import _ranges, _shim

AnyFunction = Callable[..., Any]


class _Call:
    """One call of such a function."""

    __slots__ = ("_inner", "_name")

    def __init__(self, name: str) -> None:
        self._name = name
        # The ranges that were open in it when it last stopped.
        self._inner: list[_ranges.Range] = []

    @types.coroutine
    def run(self, body: Any) -> Generator[Any, Any, Any]:
        """Like `yield from body`, and it can be awaited too."""
        resume, value = body.send, None
        while True:
            try:
                # In a variable, the item would keep a tensor's memory until the next step.
                items = [self._step(resume, value)]
            except StopIteration as stop:
                return stop.value
            finally:
                value = None
            try:
                resume, value = body.send, (yield items.pop())
            except BaseException as error:
                resume, value = body.throw, error

    def _step(self, resume: AnyFunction, value: object) -> Any:
        if not (self._inner or _shim.is_heard()):
            return resume(value)
        own = _ranges.Range(self._name)
        _ranges.push(own, *self._inner)
        try:
            return resume(value)
        finally:
            self._inner = _ranges.pop_from(own)[1:]


def generator(name: str, function: AnyFunction) -> AnyFunction:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from _Call(name).run(function(*args, **kwargs)))

    return wrapper


def coroutine(name: str, function: AnyFunction) -> AnyFunction:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await _Call(name).run(function(*args, **kwargs))

    return wrapper


def async_generator(name: str, function: AnyFunction) -> AnyFunction:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        call, body = _Call(name), function(*args, **kwargs)
        step = body.asend(None)
        while True:
            try:
                items = [await call.run(step)]
            except StopAsyncIteration:
                return
            try:
                step = body.asend((yield items.pop()))
            except BaseException as error:
                step = body.athrow(error)

    return wrapper
