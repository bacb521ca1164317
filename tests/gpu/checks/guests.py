"""Profilers that a program starts for itself, while gpufl records it."""

import sys

from harness import expectations
from harness.context import Context, python
from harness.recording import Profile
from harness.registry import check


def expect_turns(context: Context, script: str, *wrapper: str) -> list[Profile]:
    """For a script that uses guest.py. Returns gpufl's kernels before, between and after."""
    result, run = context.result, context.record([*wrapper, *python(script)])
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


@check("torch")
def torch_profiler_without_preload(context: Context) -> None:
    """The same with the shim loaded by the driver alone, as under Kubernetes and Slurm."""
    expect_turns(context, "own_profiler.py", "env", "-u", "LD_PRELOAD")


@check("torch")
def unloadable_shim(context: Context) -> None:
    """The driver and NVTX say nothing about a shim that is missing, or is no library."""
    script = (
        "import torch; torch.cuda.nvtx.range_push('a'); print(torch.ones(2).cuda().sum().item())"
    )
    for name, path in [("missing", "/no/shim.so"), ("damaged", __file__)]:
        variables = {"CUDA_INJECTION64_PATH": path, "NVTX_INJECTION64_PATH": path}
        job = context.start(name, [sys.executable, "-c", script], variables)
        job.finish()
        context.result.equal(f"{name}: its output", job.output().strip(), "2.0")
        context.result.expect(f"{name}: its errors", path not in job.errors(), job.errors())


@check("jax")
def jax_profiler(context: Context) -> None:
    """JAX's profiler gets every kernel twice, and gpufl has stacks between and after."""
    expect_turns(context, "own_jax_profiler.py")
