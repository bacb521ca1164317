"""The driver API, loaded by dlopen. This also runs on the simulated driver."""

from harness import expectations
from harness.context import WORKLOADS, Context
from harness.registry import check

SOURCE = WORKLOADS.parents[2] / "xtask/demo/workload.c"
STEPS, EVALUATIONS, LAYERS, BATCH_BYTES = 40, 10, 4, 8 << 20


@check("gcc")
def demo(context: Context) -> None:
    """The demo's workload gives exact counts and bytes, eagerly and in its graph."""
    program = context.folder / "train"
    flags = ["-O2", "-g", "-fomit-frame-pointer", "-fno-optimize-sibling-calls"]
    context.output("gcc", ["gcc", *flags, SOURCE, "-ldl", "-o", program])
    result, run = context.result, context.record([program])
    kernels = run.recording.kernels()
    for path, count in [
        ("train_step", STEPS * (10 * LAYERS + 1)),
        ("train_step forward attention linear", STEPS * 2 * LAYERS),
        ("train_step backward", STEPS * 3 * LAYERS),
        ("evaluate", EVALUATIONS * 7 * LAYERS),
        ("evaluate [graph] capture_evaluation feed_forward", EVALUATIONS * 3 * LAYERS),
    ]:
        result.equal(f"kernels under {path}", kernels.under("main", *path.split()).count, count)
    uploads = run.recording.profile("transfers", "direction", "bytes").under("load_batch")
    result.equal("bytes under load_batch", uploads.total, STEPS * BATCH_BYTES)
    expectations.complete(result, run)
