"""Work stands under the model's modules and lines, going backward and when compiled too."""

from harness import expectations
from harness.context import Context, python
from harness.recording import Group
from harness.registry import check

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


def expect_compiled_lines(context: Context, script: str, function: str, *arguments: str) -> None:
    result, run = context.result, context.record(python(script, *arguments))
    kernels = run.recording.kernels(run.facts["steady"])
    result.note("kernels by line", kernels.counts_by(lambda group: innermost_line(group, script)))
    label = f"GPU time under a line of {function}"
    expectations.share(result, label, kernels, lambda group: is_in(group, script, function), 0.7)
    expectations.complete(result, run)


@check("torch", "triton", timeout=90)
def compiled_lines(context: Context) -> None:
    """Kernels from torch.compile stand under the lines of the model's forward method."""
    expect_compiled_lines(context, "two_stages.py", "forward", "compiled")


@check("jax")
def jax_lines(context: Context) -> None:
    """JAX's kernels stand under the lines of the function that was compiled."""
    expect_compiled_lines(context, "jax_model.py", "layer")
