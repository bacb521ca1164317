"""Ratios with confidence intervals, and the distance between two profiles."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key")
Span = tuple[int, int]
"""From a start to an end, in nanoseconds by the wall clock."""

# Student's t at 97.5%, for 1 to 10 degrees of freedom.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


@dataclass(frozen=True)
class Overhead:
    """A slowdown, and the half-width of its 95% confidence interval, as shares of the run time."""

    mean: float
    error: float
    pairs: int

    @staticmethod
    def of(ratios: Sequence[float]) -> "Overhead":
        freedom = len(ratios) - 1
        if freedom < 1:
            return Overhead(ratios[0] - 1 if ratios else math.nan, math.inf, len(ratios))
        t = _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.7 / freedom
        error = t * statistics.stdev(ratios) / math.sqrt(len(ratios))
        return Overhead(statistics.fmean(ratios) - 1, error, len(ratios))

    def __str__(self) -> str:
        return f"{self.mean:+.2%} ±{self.error:.2%}"


def inside(steps: Sequence[Span], span: Span) -> list[Span]:
    return [step for step in steps if span[0] <= step[0] and step[1] <= span[1]]


def mean_ns(steps: Sequence[Span]) -> float:
    """The mean, since a median would hide what a tool costs in a few steps."""
    return statistics.fmean(end - start for start, end in steps) if steps else math.nan


def sandwiched(times: Sequence[float]) -> list[float]:
    """Given times that alternate off, on, off, the ratio of each on to the two around it."""
    ratios = (2 * times[i] / (times[i - 1] + times[i + 1]) for i in range(1, len(times) - 1, 2))
    return [ratio for ratio in ratios if not math.isnan(ratio)]


def distance(a: Mapping[Key, float], b: Mapping[Key, float]) -> float:
    """The total variation distance: the share that would have to move to make one the other."""
    total_a, total_b = sum(a.values()), sum(b.values())
    if not (total_a and total_b):
        return math.nan
    return sum(abs(a.get(key, 0) / total_a - b.get(key, 0) / total_b) for key in {*a, *b}) / 2
