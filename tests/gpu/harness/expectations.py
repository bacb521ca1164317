"""Expectations that many checks share."""

from collections.abc import Callable

from harness.context import Run
from harness.recording import Group, Profile
from harness.result import Result

MEMORY_BUDGET = 300_000_000
TIME_TOLERANCE = 0.02


def share(
    result: Result, label: str, profile: Profile, good: Callable[[Group], bool], at_least: float
) -> None:
    """Expects enough of a profile's total to be `good`, and shows the worst stack that is not."""
    rest = profile.where(lambda group: not good(group))
    result.share(label, profile.total - rest.total, profile.total, at_least)
    if rest.total > (1 - at_least) * profile.total:
        stack = str(rest.heaviest(1)[0])
        result.note("  mostly", stack if len(stack) < 500 else f"{stack[:250]} ... {stack[-250:]}")


def rooted(result: Result, profile: Profile, what: str = "GPU time") -> None:
    share(result, f"{what} with a stack to the thread's root", profile, lambda g: g.rooted, 0.999)


def under_script(result: Result, profile: Profile, script: str, what: str = "GPU time") -> None:
    def in_script(group: Group) -> bool:
        return any(frame.is_in(script) for frame in group.frames)

    share(result, f"{what} under a line of {script}", profile, in_script, 0.99)


def complete(result: Result, run: Run) -> None:
    """Expects no loss, whole stacks, and an agent within its memory."""
    result.equal("losses", run.recording.losses(), {})
    rooted(result, run.recording.gpu_time())
    ok = 0 < run.peak_bytes < MEMORY_BUDGET
    result.expect("gpufl's peak memory", ok, f"{run.peak_bytes / 1e6:.0f} MB")
