"""How much of a job a tool saw, and how far an estimate is from an exact recording."""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc
from harness.job import Facts, JobError

from benchmark import peers, stats
from benchmark.stats import Span

CLOCK_ERROR_NS = 2_000_000


@dataclass
class Seen:
    """What a tool saw of some whole steps."""

    steps: int = 0
    kernels: float = 0
    ns: float = 0
    by_stack: Counter[tuple[object, str]] = field(default_factory=Counter)
    ns_by_name: Counter[str] = field(default_factory=Counter)

    def add(self, kernels: pa.Table, steps: Sequence[Span]) -> None:
        """Steps end with a wait, so their kernels lie inside them."""
        self.steps += len(steps)
        start = pc.field("start")
        part = kernels.filter((start >= steps[0][0]) & (start < steps[-1][1]))
        weighted = pc.multiply(part["weight"], pc.cast(part["duration_ns"], pa.float64()))
        sums = part.append_column("ns", weighted).group_by(["stack_id", "name"])
        for row in sums.aggregate([("weight", "sum"), ("ns", "sum")]).to_pylist():
            self.kernels += row["weight_sum"]
            self.ns += row["ns_sum"] or 0
            self.by_stack[row["stack_id"], row["name"]] += row["ns_sum"] or 0
            self.ns_by_name[row["name"]] += row["ns_sum"] or 0

    def add_work(self, work: Sequence[peers.Work], steps: Sequence[Span]) -> None:
        """`work` is in order of time, and the job rested before and after these steps."""
        self.steps += len(steps)
        edges = (steps[0][0] - CLOCK_ERROR_NS, steps[-1][1] + CLOCK_ERROR_NS)
        first, end = (bisect.bisect(work, edge, key=lambda it: it.start) for edge in edges)
        self.kernels += sum(it.kernels for it in work[first:end])
        self.ns += sum(it.ns for it in work[first:end])


def compare(estimate: Seen, before: Seen, after: Seen) -> Facts:
    """`before` and `after` are exact, and weigh the same. They show how the job itself drifts."""
    if not all(seen.ns for seen in (estimate, before, after)):
        raise JobError("a recording has no kernel of the job's steps")
    exact = Seen(steps=2)
    for seen in (before, after):
        exact.by_stack.update({key: ns // seen.steps for key, ns in seen.by_stack.items()})
        exact.ns_by_name.update({key: ns // seen.steps for key, ns in seen.ns_by_name.items()})

    def step_ns(seen: Seen) -> float:
        return seen.ns_by_name.total() / seen.steps

    def error(name: str) -> float:
        own, true = (seen.ns_by_name[name] / seen.steps for seen in (estimate, exact))
        return (own - true) / step_ns(exact)

    furthest = max(estimate.ns_by_name | exact.ns_by_name, key=lambda name: abs(error(name)))
    return {
        "against record": f"{step_ns(estimate) / step_ns(exact) - 1:+.1%}",
        "distance": f"{stats.distance(estimate.by_stack, exact.by_stack):.1%}",
        "the job's drift": f"{step_ns(after) / step_ns(before) - 1:+.1%}",
        "furthest kernel": f"{error(furthest):+.1%} of the total: {furthest[:80]}",
    }
