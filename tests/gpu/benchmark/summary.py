"""One table of whole costs, made from the benchmark's separate comparisons."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.job import Facts

from benchmark.stats import Overhead

WINDOWS = "agent, its windows"
BETWEEN, PAUSED, LEFT = "between windows", "in a pause", "after an agent"
EAGER = ("launch_loop", "launch_bound", "decoder")
"""The workloads whose steps take as long as their launches do."""


class Cost(NamedTuple):
    overhead: Overhead
    step_ns: float
    """Without the tool."""

    def microseconds(self, launches: float) -> tuple[float, float]:
        """For each launch, with its error."""
        each = self.step_ns / launches / 1e3
        return self.overhead.mean * each, self.overhead.error * each


def _sum(first: Overhead, second: Overhead, sign: int = 1) -> Overhead:
    return Overhead(first.mean + sign * second.mean, math.hypot(first.error, second.error), 0)


def _cells(costs: Mapping[str, Cost], launches: float) -> Iterator[tuple[str, object]]:
    if WINDOWS in costs and BETWEEN in costs:
        yield "agent", _sum(costs[WINDOWS].overhead, costs[BETWEEN].overhead)
    for tool in (WINDOWS, BETWEEN, PAUSED, LEFT, "floor", "record", "no-ebpf"):
        if tool in costs:
            yield tool, costs[tool].overhead
    for tool, base in [("record", "floor"), ("no-ebpf", "record")]:
        if tool in costs and base in costs:
            yield f"{tool} over {base}", _sum(costs[tool].overhead, costs[base].overhead, -1)
            if launches:
                own, least = (costs[it].microseconds(launches) for it in (tool, base))
                figure = f"{own[0] - least[0]:.2f} ±{math.hypot(own[1], least[1]):.2f}"
                yield f"{tool} over {base}, µs a launch", figure


def table(
    costs: Mapping[tuple[str, str], Cost], launches: Mapping[str, float], accuracy: Sequence[Facts]
) -> list[Facts]:
    """`costs` is by tool and workload, and `launches` gives a step's by workload."""
    rows: dict[str, Facts] = {}

    def put(measure: str, workload: str, figure: object) -> None:
        rows.setdefault(measure, {"measure": measure})[workload] = str(figure)

    for workload in dict.fromkeys(workload for _, workload in costs):
        own = {tool: cost for (tool, its), cost in costs.items() if its == workload}
        for measure, figure in _cells(own, launches.get(workload, 0) * (workload in EAGER)):
            put(measure, workload, figure)
    for row in accuracy:
        put("agent against record, in total", row["workload"], row["against record"])
        put("the same, by stack", row["workload"], row["distance"])
    return list(rows.values())
