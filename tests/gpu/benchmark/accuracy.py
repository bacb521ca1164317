"""How much of a job a tool saw, and how far an estimate is from an exact recording."""

import bisect
from collections import Counter, defaultdict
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
    own, first, last = (seen.ns / seen.steps for seen in (estimate, before, after))
    true = (first + last) / 2
    exact: dict[tuple[object, str], float] = defaultdict(float)
    for seen in (before, after):
        for key, ns in seen.by_stack.items():
            exact[key] += ns / seen.steps / 2
    errors: dict[str, float] = defaultdict(float)
    for key in {*estimate.by_stack, *exact}:
        errors[key[1]] += estimate.by_stack[key] / estimate.steps - exact.get(key, 0)
    furthest = max(errors, key=lambda name: abs(errors[name]))
    return {
        "against record": f"{own / true - 1:+.1%}",
        "distance": f"{stats.distance(estimate.by_stack, exact):.1%}",
        "the job's drift": f"{last / first - 1:+.1%}",
        "furthest kernel": f"{errors[furthest] / true:+.1%} of the total: {furthest[:80]}",
    }
