"""Other ways to reach the GPU from Python."""

from harness import expectations
from harness.context import Context, python
from harness.registry import check


def expect_own_kernel(context: Context, script: str) -> None:
    """For a script that launches `add_one` from `launch_many`."""
    result, run = context.result, context.record(python(script))
    result.equal("the program's result is right", run.facts["correct"], True)
    kernels, launches = run.recording.kernels().named("add_one"), run.facts["launches"]
    result.equal("kernels called add_one", kernels.count, launches)
    result.equal("  under launch_many", kernels.under("launch_many").count, launches)
    expectations.under_script(result, run.recording.gpu_time(), script)
    expectations.complete(result, run)


@check("torch", "triton")
def triton(context: Context) -> None:
    """A Triton kernel is counted exactly, under the line that launched it."""
    expect_own_kernel(context, "with_triton.py")


@check("cupy")
def cupy(context: Context) -> None:
    """A CuPy kernel is counted exactly, under the line that launched it."""
    expect_own_kernel(context, "with_cupy.py")


@check("numba_cuda")
def numba(context: Context) -> None:
    """A Numba kernel is counted exactly, under the line that launched it."""
    expect_own_kernel(context, "with_numba.py")


@check("jax")
def jax(context: Context) -> None:
    """JAX's kernels are counted exactly and have whole stacks, whichever thread launches them."""
    result, run = context.result, context.record(python("with_jax.py"))
    result.equal("the program's result is right", run.facts["correct"], True)
    kernels = run.recording.kernels(run.facts["steady"])
    result.equal("kernels", kernels.count, run.facts["steps"])
    # XLA is free to launch from threads of its own, which have no Python frames to show.
    result.note("  under launch_many", kernels.under("launch_many").count)
    result.note("  their names", kernels.counts_by(lambda group: group.name))
    expectations.complete(result, run)
