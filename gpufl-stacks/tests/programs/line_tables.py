"""Prints real line tables: first line, table in hex, then start:end:line for each range."""

import argparse
import asyncio.base_events
import types
from pathlib import Path

FAR_LINES = "def f(x):\n    for y in x:" + "\n" * 5000 + "        g(" + "y," * 200 + ")\n"


def dump(code):
    ranges = (f"{start}:{end}:{line}" for start, end, line in code.co_lines())
    print(code.co_firstlineno, "x" + code.co_linetable.hex(), *ranges)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            dump(constant)


dump(compile(FAR_LINES, "far", "exec"))
for module in (argparse, asyncio.base_events):
    dump(compile(Path(module.__file__).read_bytes(), module.__file__, "exec"))
