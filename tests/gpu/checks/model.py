"""Work stands under the model's modules and lines, going backward and when compiled too."""

import time

from harness import expectations, sessions
from harness.context import Context, python
from harness.recording import Group, Profile
from harness.registry import check
from harness.result import Result

LINEARS = [f"Sequential.{stage}.{name}" for stage in "01" for name in ("up", "down")]


def innermost_line(group: Group, script: str) -> str | None:
    return next((str(frame) for frame in reversed(group.frames) if frame.is_in(script)), None)


def is_in(group: Group, script: str, function: str) -> bool:
    return function in (innermost_line(group, script) or "").split(" ")[0]


def expect_modules(context: Context, how: str) -> None:
    result, run = context.result, context.record(python("two_stages.py", how))
    products = run.recording.kernels(run.facts["steady"]).named("nvjet")
    for path in LINEARS:
        own = products.under(path)
        backward = own.under("[gradient]").count
        counts = (own.count - backward, backward)
        steps = run.facts["steps"]
        result.equal(f"products of {path}, forward and backward", counts, (steps, 2 * steps))
    expectations.complete(result, run)


@check("torch")
def modules(context: Context) -> None:
    """Each linear module has one matrix product going forward, and two going backward."""
    expect_modules(context, "eager")


@check("torch")
def modules_in_a_graph(context: Context) -> None:
    """The same holds when both passes were captured."""
    expect_modules(context, "graph")


def expect_lines(result: Result, kernels: Profile, script: str, function: str) -> None:
    result.note("kernels by line", kernels.counts_by(lambda group: innermost_line(group, script)))
    label = f"GPU time under a line of {function}"
    expectations.share(result, label, kernels, lambda group: is_in(group, script, function), 0.7)


def expect_compiled_lines(context: Context, script: str, function: str, *arguments: str) -> None:
    run = context.record(python(script, *arguments))
    expect_lines(context.result, run.recording.kernels(run.facts["steady"]), script, function)
    expectations.complete(context.result, run)


@check("torch", "triton", timeout=90)
def compiled_lines(context: Context) -> None:
    """Kernels from torch.compile stand under the lines of the model's forward method."""
    expect_compiled_lines(context, "two_stages.py", "forward", "compiled")


@check("jax")
def jax_lines(context: Context) -> None:
    """JAX's kernels stand under the lines of the function that was compiled."""
    expect_compiled_lines(context, "jax_model.py", "layer")


@check("jax", timeout=90)
def jax_lines_in_windows(context: Context) -> None:
    """They still do under the default agent, which misses the updates between its windows."""
    job = context.start_with_shim("job", python("jax_model.py", "serve"), sessions.DEBUG)
    job.next_facts()
    agent = context.start_agent(job, budget=None)
    job.ask()
    job.wait_until(lambda: not job.running or sessions.ended(job) >= 1)
    start_ns = time.time_ns()
    job.wait_until(lambda: not job.running or sessions.ended(job) >= 4)
    job.finish()
    agent.terminate()
    recording = context.finish(agent, "agent").recording
    context.result.expect("coverage", "window" in recording.states(), recording.states())
    kernels = recording.kernels({"start_ns": start_ns, "end_ns": time.time_ns()})
    expect_lines(context.result, kernels, "jax_model.py", "layer")
    context.result.equal("losses", recording.losses(), {})
