"""The driver API, loaded by dlopen. This also runs on the simulated driver."""

from harness import expectations
from harness.context import WORKLOADS, Context, python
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


@check()
def cuinit_after_main_thread(context: Context) -> None:
    """A job that starts CUDA after its main thread has ended keeps its copy, and ends."""
    run = context.record(python("in_cuinit.py", "outlived"))
    copied = run.recording.profile("transfers", "direction", "bytes").total
    context.result.equal("bytes copied", copied, run.facts["bytes"])
    context.result.equal("losses", run.recording.losses(), {})


@check()
def exit_in_cuinit(context: Context) -> None:
    """A job that exits while another thread starts CUDA succeeds, as it does with no gpufl."""
    for ms in ["5", "20", "50", "100", "200", "400", "800"]:
        job = python("in_cuinit.py", "exits", ms)
        with context.part(f"the exit after {ms} ms"):
            context.output(f"plain-{ms}", job)
            run = context.record(job, name=f"record-{ms}")
            context.result.equal(f"losses after {ms} ms", run.recording.losses(), {})
