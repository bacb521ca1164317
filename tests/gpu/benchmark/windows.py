"""What an agent's windows cost a job that runs without a break.

Windows come seconds apart, so no short slice of the job holds a fair share of them. Instead, the
steps of each window's session are compared with those just before and after it.
"""

import math
from collections.abc import Sequence

from benchmark import stats
from benchmark.stats import Span

MARGIN_NS = 150_000_000
"""A session stops the job a little before its first line is seen."""
BESIDE_NS = 1_000_000_000


def ratios(steps: Sequence[Span], sessions: Sequence[Span]) -> list[float]:
    """For each session, the time from one to the next, over that time without what it cost."""
    if len(sessions) < 2:
        return []
    cycle_ns = (sessions[-1][0] - sessions[0][0]) / (len(sessions) - 1)
    found = []
    for opened, ended in sessions:
        start, end = opened - MARGIN_NS, ended + MARGIN_NS
        during = [step for step in steps if start < step[1] and step[0] < end]
        beside = [(start - BESIDE_NS, start), (end, end + BESIDE_NS)]
        plain_ns = stats.mean_ns([step for span in beside for step in stats.inside(steps, span)])
        lost_ns = len(during) * (stats.mean_ns(during) - plain_ns)
        found.append(cycle_ns / (cycle_ns - lost_ns))
    return [ratio for ratio in found if not math.isnan(ratio)]
