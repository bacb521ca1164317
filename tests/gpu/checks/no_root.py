"""`record` with no privileges sees what it sees with eBPF, and harms no job.

Half of the jobs have a seccomp filter, as in a container.
"""

import re
from collections import Counter

from harness import expectations
from harness.context import NO_CAPABILITIES, Context, Run, python
from harness.job import Command, Job
from harness.registry import check

LANES, JOBS_A_LANE = 6, 4


def start(context: Context, name: str, command: Command, is_filtered: bool) -> Job:
    record: Command = [context.gpufl, "record", "-o", context.store(name), "--", *command]
    sandbox = python("filtered.py") if is_filtered else []
    job = context.start(name, [*sandbox, *NO_CAPABILITIES, *record])
    job.wait_for_message("without eBPF")
    return job


def stacks(run: Run) -> Counter[str | None]:
    kernels = run.recording.kernels(run.facts["steady"])
    return Counter(kernels.counts_by(lambda group: ";".join(map(str, group.frames))))


@check("torch")
def same_stacks(context: Context) -> None:
    """Each whole stack has as many kernels as under eBPF, forward, backward and in a graph."""
    for how in ("eager", "graph"):
        command = python("two_stages.py", how)
        kinds = {"without": False, "filtered": True}
        jobs = [start(context, f"{how}-{name}", command, kinds[name]) for name in kinds]
        expected = stacks(context.record(command, name=how))
        context.result.expect(f"{how}: stacks", len(expected) > 10, len(expected))
        for job in jobs:
            run = context.finish(job, job.name)
            found = stacks(run)
            differing = (found - expected) + (expected - found)
            context.result.equal(f"  that differ in {job.name}", list(differing)[:2], [])
            expectations.complete(context.result, run)


@check("torch", timeout=120)
def unharmed_without_ebpf(context: Context) -> None:
    """Jobs that train, copy and replay graphs give their results, with CPU samples by signal."""
    plain = context.start("plain", python("soak_forks.py"))
    lanes = [start(context, f"lane{n}", python("soak_forks.py"), n % 2 == 1) for n in range(LANES)]
    plain.send("0")
    for lane in lanes:
        for _ in range(JOBS_A_LANE):
            lane.send("1")
    plain.finish()
    (expected,) = re.findall('"result": .*', plain.output())
    for lane in lanes:
        run = context.finish(lane, lane.name)
        output = lane.output()
        counts = [output.count(text) for text in ('"status": 0', expected)]
        context.result.equal(f"{lane.name}: unharmed, and right", counts, [JOBS_A_LANE] * 2)
        context.result.expect("  CPU samples", bool(run.recording.rows("cpu_samples")), "")
        expectations.complete(context.result, run)
