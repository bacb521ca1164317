"""How much of a job a tool saw, and how far an estimate is from an exact recording."""

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

import pyarrow as pa
import pyarrow.compute as pc
from harness.context import Context
from harness.job import Command, Facts, JobError
from harness.recording import Recording

from benchmark import peers, stats
from benchmark.stats import Span

CLOCK_ERROR_NS = 2_000_000
Profile = Mapping[str, float]
"""The GPU time of a step, by folded stack."""


@dataclass
class Seen:
    """What a tool saw of some whole steps."""

    steps: int = 0
    kernels: float = 0
    ns: float = 0

    def add(self, kernels: pa.Table, steps: Sequence[Span]) -> None:
        """Steps end with a wait, so their kernels lie inside them."""
        self.steps += len(steps)
        start = pc.field("start")
        part = kernels.filter((start >= steps[0][0]) & (start < steps[-1][1]))
        self.kernels += len(part)
        self.ns += pc.sum(part["duration_ns"]).as_py() or 0

    def add_work(self, work: Sequence[peers.Work], steps: Sequence[Span]) -> None:
        """`work` is in order of time, and the job rested before and after these steps."""
        self.steps += len(steps)
        edges = (steps[0][0] - CLOCK_ERROR_NS, steps[-1][1] + CLOCK_ERROR_NS)
        first, end = (bisect.bisect(work, edge, key=lambda it: it.start) for edge in edges)
        self.kernels += sum(it.kernels for it in work[first:end])
        self.ns += sum(it.ns for it in work[first:end])


def read(context: Context, recording: Recording, steps: Sequence[Span]) -> Profile:
    """Asks gpufl itself, since it spreads each window over the time that it stands for."""
    edges = (steps[0][0], steps[-1][1])
    since, until = (datetime.fromtimestamp(ns / 1e9, timezone.utc).isoformat() for ns in edges)
    export: Command = [context.gpufl, "export", recording.folder, "--format", "folded"]
    command = [*export, "--frames", "all", "--since", since, "--until", until]
    profile: dict[str, float] = defaultdict(float)
    for line in context.output(f"{recording.folder.stem}-folded", command).splitlines():
        stack, ns = line.replace(";[estimated]", "").rsplit(" ", 1)
        profile[stack] += int(ns) / len(steps)
    return profile


def compare(estimate: Profile, before: Profile, after: Profile) -> Facts:
    """`before` and `after` are exact, and weigh the same. They show how the job itself drifts."""
    own, first, last = (sum(profile.values()) for profile in (estimate, before, after))
    if not (own and first and last):
        raise JobError("a recording has no kernel of the job's steps")
    true = (first + last) / 2
    exact = {key: (before.get(key, 0) + after.get(key, 0)) / 2 for key in {*before, *after}}
    errors: dict[str, float] = defaultdict(float)
    for key in {*estimate, *exact}:
        errors[key.rpartition(";")[2]] += estimate.get(key, 0) - exact.get(key, 0)
    furthest = max(errors, key=lambda name: abs(errors[name]))
    return {
        "against record": f"{own / true - 1:+.1%}",
        "distance": f"{stats.distance(estimate, exact):.1%}",
        "the job's drift": f"{last / first - 1:+.1%}",
        "furthest kernel": f"{errors[furthest] / true:+.1%} of the total: {furthest[:80]}",
    }
