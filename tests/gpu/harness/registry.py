"""Declares checks and finds them."""

import importlib
import importlib.util
import os
import pkgutil
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import checks

from harness.context import Context, find_nvcc

Body = Callable[[Context], None]


@dataclass(frozen=True)
class Check:
    name: str
    topic: str
    summary: str
    body: Body
    needs: tuple[str, ...]
    alone: bool
    timeout: float

    def missing(self) -> list[str]:
        """What this machine lacks to run the check."""
        programs = {"nvcc": find_nvcc(), "gcc": shutil.which("gcc")}
        programs |= {need: os.environ.get(need[1:]) for need in self.needs if need[0] == "$"}
        return [
            need
            for need in self.needs
            if not (programs[need] if need in programs else importlib.util.find_spec(need))
        ]


_CHECKS: dict[str, Check] = {}


def check(*needs: str, alone: bool = False, timeout: float = 90) -> Callable[[Body], Body]:
    """Marks a check, which is skipped without the modules, compilers or $VARIABLES it `needs`.

    A check that measures time or load must run `alone`. The others share the GPU.
    """

    def register(body: Body) -> Body:
        name = body.__name__
        if name in _CHECKS:
            raise ValueError(f"two checks are called {name}")
        topic = body.__module__.rpartition(".")[2]
        summary = (body.__doc__ or "").partition("\n")[0]
        _CHECKS[name] = Check(name, topic, summary, body, needs, alone, timeout)
        return body

    return register


def discover() -> dict[str, Check]:
    for module in pkgutil.iter_modules(checks.__path__):
        importlib.import_module(f"checks.{module.name}")
    return _CHECKS


def select(known: dict[str, Check], only: str | None) -> list[Check]:
    """The checks that a comma-separated list names, by their own names or their files'."""
    if only is None:
        return list(known.values())
    wanted = set(only.split(","))
    if unknown := wanted - set(known) - {check.topic for check in known.values()}:
        raise LookupError(f"no check or topic is called {sorted(unknown)}; --help lists them")
    return [check for check in known.values() if wanted & {check.name, check.topic}]
