"""Profilers that a program starts for itself, while gpufl records it."""

from harness import expectations
from harness.context import Context, python
from harness.recording import Profile
from harness.registry import check


def expect_turns(context: Context, script: str) -> list[Profile]:
    """For a script that uses guest.py. Returns gpufl's kernels before, between and after."""
    result, run = context.result, context.record(python(script))
    launches, recording = run.facts["launches"], run.recording
    result.equal("the program's result is right", run.facts["correct"], True)
    result.equal("kernels in the profiler's two traces", run.facts["guest_saw"], [launches] * 2)
    turns = [recording.kernels(span) for span in run.facts["time_ranges"]]
    for when, kernels in zip(("before", "between", "after"), turns, strict=True):
        result.equal(f"kernels that gpufl saw {when} them", kernels.count, launches)
        expectations.rooted(result, kernels, "  their time")
    states = recording.states()
    result.expect("coverage", {"traced", "conflict"} <= set(states), states)
    result.note("losses", recording.losses())
    return turns


@check("torch")
def torch_profiler(context: Context) -> None:
    """torch.profiler gets every kernel twice, and gpufl has stacks between and after."""
    for kernels in expect_turns(context, "own_profiler.py"):
        expectations.under_script(context.result, kernels, "own_profiler.py")


@check("jax")
def jax_profiler(context: Context) -> None:
    """JAX's profiler gets every kernel twice, and gpufl has stacks between and after."""
    expect_turns(context, "own_jax_profiler.py")
