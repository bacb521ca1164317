"""Compares processes that cannot be switched, by letting them take turns on the GPU."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.job import Facts, Job

from benchmark import stats
from benchmark.stats import Span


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
    """Each of `jobs` is a plain job and one with the tool. They go together, in a random order."""
    pairs, draws = [Pair() for _ in jobs], random.Random(0)
    for _ in range(rounds):
        for (plain, tool), pair in zip(jobs, pairs, strict=True):
            for job, turns in draws.sample([(plain, pair.plain), (tool, pair.tool)], 2):
                turns.append(take(job, workload))
    return pairs


def step_ns(turns: Sequence[Sequence[Span]]) -> float:
    """The first step of a turn pays for the change of process, and is left out."""
    return sum(stats.mean_ns(steps[1:]) for steps in turns) / len(turns)


def fastest_ratios(pairs: Sequence[Pair]) -> list[float]:
    """One a pair, of each process's fastest step. A cost on every launch shows in that one too."""

    def fastest_ns(turns: Sequence[Sequence[Span]]) -> int:
        return min(end - start for steps in turns for start, end in steps[1:])

    return [fastest_ns(pair.tool) / fastest_ns(pair.plain) for pair in pairs]


def ratios(pairs: Sequence[Pair]) -> list[float]:
    """One a pair, so that an interval covers how processes differ. A lone pair has one a turn."""
    if len(pairs) == 1:
        turns = zip(pairs[0].plain, pairs[0].tool, strict=True)
        pairs = [Pair([plain], [tool]) for plain, tool in turns]
    return [step_ns(pair.tool) / step_ns(pair.plain) for pair in pairs]
