"""Compares processes that cannot be switched, by letting them take turns on the GPU."""

import math
import os
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.job import Facts, Job

from benchmark import stats
from benchmark.stats import Span

VISIT_ROUNDS = 16
"""Two processes differ by a percent or so for a second at a time, so each pair has many visits."""


def ask(job: Job, line: str) -> Facts:
    """A job that hangs must not use up the time of the other tools."""
    return job.ask(line, timeout=20)


def take(job: Job, workload: str) -> list[Span]:
    steps: list[Span] = ask(job, f"take {workload}")["steps"]
    return steps


@dataclass
class Pair:
    """The steps of each turn, in a process with no tool and in one with it."""

    plain: list[list[Span]] = field(default_factory=list)
    tool: list[list[Span]] = field(default_factory=list)


def run(jobs: Sequence[tuple[Job, Job]], workload: str, rounds: int) -> list[Pair]:
    """Each of `jobs` is a plain job and one with the tool."""
    pairs, visits = [Pair() for _ in jobs], math.ceil(rounds / VISIT_ROUNDS)
    for _ in range(visits):
        for (plain, tool), pair in zip(jobs, pairs, strict=True):
            visit = _visit(plain, tool, workload, math.ceil(rounds / visits))
            pair.plain += visit.plain
            pair.tool += visit.tool
    return pairs


def _visit(plain: Job, tool: Job, workload: str, rounds: int) -> Pair:
    """The two hand over to each other, so that their turns meet the same state of the machine."""
    with tempfile.TemporaryDirectory() as folder:
        first, second = f"{folder}/first", f"{folder}/second"
        os.mkfifo(first)
        os.mkfifo(second)
        plain.send(f"alternate {workload} {rounds} {first} {second}")
        tool.send(f"alternate {workload} {rounds} {second} {first}")
        # A FIFO that nobody has open forgets its byte.
        with open(first, "r+b", buffering=0) as start, open(second, "r+b", buffering=0):
            start.write(b".")
            return Pair(*(job.next_facts(timeout=20 + rounds)["turns"] for job in (plain, tool)))


def step_ns(turns: Sequence[Sequence[Span]]) -> float:
    """The first step of a turn pays for the change of process, and is left out."""
    return sum(stats.mean_ns(steps[1:]) for steps in turns) / len(turns)


def ratios(pairs: Sequence[Pair]) -> list[float]:
    """A lone pair has one a round. Several have one each, to cover how processes differ.

    That is the median round's. A cost on every launch shows in it, and the machine's stalls do not.
    """
    by_pair = [
        [step_ns([tool]) / step_ns([plain]) for plain, tool in zip(it.plain, it.tool, strict=True)]
        for it in pairs
    ]
    return by_pair[0] if len(pairs) == 1 else [statistics.median(own) for own in by_pair]
