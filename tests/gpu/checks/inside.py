"""PC sampling, SASS metrics and hardware counters, on kernels whose answer is known."""

import csv
import itertools
import json
import shutil
import statistics
import time
from typing import Any

from harness import sessions
from harness.context import Context, Run, python
from harness.job import Command, Job
from harness.registry import check

DRAM = ["dram__bytes_read.sum", "dram__bytes_write.sum"]
CLOSING_NS = 200_000_000
"""How long after a window's end the job may still be waiting for it."""


def inside(context: Context, run: Run) -> dict[str, Any]:
    """The JSON report's part on kernels' insides. No engine may have had any trouble."""
    folder = run.recording.folder
    report = context.output(
        f"{folder.stem}-json", [context.gpufl, "report", folder, "--format=json"]
    )
    found: dict[str, Any] = json.loads(report)["inside_kernels"]
    context.result.equal(f"troubles in {folder.stem}", found["troubles"], [])
    return found


def row_of(rows: list[dict[str, Any]], kernel: str, key: str = "kernel") -> dict[str, Any]:
    return next(row for row in rows if row[key].startswith(kernel))


def check_stalls(context: Context, run: Run) -> None:
    result, found = context.result, inside(context, run)
    chase = row_of(found["stalls"], "chase")
    waiting = row_of(chase["reasons"], "long_scoreboard", "reason")["samples"]
    result.share("the chase's samples on long_scoreboard", waiting, chase["samples"], 0.9)
    hottest = row_of(found["hot_lines"], "chase")["source"]["line"]
    result.equal("its hottest line", hottest, run.facts["chase_line"])
    stacks = run.recording.stacks
    rows = [row for row in run.recording.rows("stalls") if row["kernel"].startswith("chase")]
    for site, due in [("chase_directly", 6 / 8), ("chase_in_graph", 2 / 8)]:
        under = (row for row in rows if any(f.function == site for f in stacks[row["stack_id"]]))
        samples = sum(row["samples"] for row in under)
        result.near(f"its samples under {site}", samples, due * chase["samples"], 0.25)


def check_instructions(context: Context, run: Run) -> None:
    result, found = context.result, inside(context, run)
    kernels = found["instructions"]
    for kernel, due in [("divergent", 0.5), ("uniform", 1.0)]:
        active = row_of(kernels, kernel)["active_share"]
        result.expect(f"active lanes in {kernel}", abs(active - due) < 0.02, f"{active:.1%}")
    # A warp reads 32 sectors in place of 4.
    result.equal(
        "excess sectors in strided", row_of(kernels, "strided")["excess_sectors"], 28 << 15
    )
    result.equal("excess sectors in coalesced", row_of(kernels, "coalesced")["excess_sectors"], 0)
    worst = max(found["instruction_lines"], key=lambda row: row["excess_sectors"])
    result.equal("the line with most", worst["source"]["line"], run.facts["strided_line"])


def check_counters(context: Context, run: Run, program: Command) -> None:
    ours = row_of(inside(context, run)["counters"], "big_copy", "name")["metrics"]
    context.result.note("big_copy's counters", ours)
    theirs = dict.fromkeys(DRAM, float(run.facts["copy_bytes"]))
    if ncu := shutil.which("ncu"):
        flags = ["--clock-control=none", "--csv", "--print-units=base", "--kernel-name=big_copy"]
        output = context.output("ncu", [ncu, *flags, f"--metrics={','.join(DRAM)}", *program])
        rows = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
        theirs = {row["Metric Name"]: float(row["Metric Value"].replace(",", "")) for row in rows}
    for metric in DRAM:
        label = f"{metric}, against {'ncu' if ncu else 'the size'}"
        context.result.near(label, ours[metric], theirs[metric], 0.1)


@check("nvcc", alone=True, timeout=45)
def known_kernels(context: Context) -> None:
    """Each engine finds what its kernels were written to show, and changes no result."""
    result, program = context.result, context.compile("inside.cu", "-lineinfo")
    plain = context.start("plain", program).finish()

    def record(name: str, *flags: str, untimed: int = 0) -> Run:
        run = context.record(program, *flags, name=name)
        result.equal(f"the result when {name}", run.facts["result"], plain["result"])
        result.equal("  kernels", run.recording.kernels().count, 14)
        result.equal(
            "  losses", run.recording.losses(), {"invalid_timestamp": untimed} if untimed else {}
        )
        return run

    with context.part("sampling"):
        check_stalls(context, record("sampled", "--pc-sampling"))
    with context.part("counting"):
        check_counters(context, record("replayed", "--counters", "--counter-launches=1"), program)
    with context.part("patching"):
        # CUPTI gives no times for a graph's kernels while it patches.
        check_instructions(context, record("patched", "--sass-metrics", untimed=2))
    rows = inside(context, record("limited", "--sass-metrics", "--kernel=^(str|uni)"))
    kernels = {row["kernel"].partition("(")[0] for row in rows["instructions"]}
    result.equal("kernels that --kernel lets in", kernels, {"strided", "uniform"})


def step_ms(job: Job, rounds: int = 3) -> float:
    return float(statistics.median(job.ask(timeout=15)["step_ms"] for _ in range(rounds)))


def check_windows(context: Context, served: Job, before: float) -> None:
    agent = context.start_agent(served, "--pc-sampling", "--max-overhead=2%")
    # The first session is exact. The budget decides how far apart the two windows after it are.
    rounds, end = [], time.monotonic() + 90
    while time.monotonic() < end and sessions.ended(served) < 3:
        rounds.append((time.time_ns(), served.ask(timeout=15)["step_ms"]))
    context.result.note("ms a step in each round", [round(ms, 2) for _, ms in rounds])
    agent.terminate()
    run = context.finish(agent, "agent")
    served.ask()
    plain = (before + step_ms(served)) / 2
    served.finish()
    inside(context, run)
    context.result.equal("losses under the agent", run.recording.losses(), {})
    samples = run.recording.rows("pc_samples", ["start", "duration_ns"])
    ends = sorted({row["start"] + row["duration_ns"] for row in samples})
    gaps = [round((later - earlier) / 1e9, 1) for earlier, later in itertools.pairwise(ends)]
    context.result.expect("seconds between windows", len(gaps) > 0, gaps)
    # Whole intervals, without the first window, which pays for loading CUPTI and its sampler.
    spanned = (ms for start, ms in rounds if ends[0] + CLOSING_NS < start <= ends[-1] + CLOSING_NS)
    windowed = statistics.mean(spanned)
    figure = f"{windowed:.3f} ms against {plain:.3f} ms: {windowed / plain - 1:+.2%}"
    context.result.expect("a step under the agent's windows", windowed < 1.02 * plain, figure)


@check("torch", alone=True, timeout=180)
def training_under_engines(context: Context) -> None:
    """Training gives the same losses under each engine, and windows of sampling cost under 2%."""
    result = context.result
    served = context.start_with_shim("served", python("rounds.py", "100"), sessions.DEBUG)
    engines = {
        "sampled": (["--pc-sampling"], "100", 3, "stalls"),
        "replayed": (["--counters", "--counter-launches=1"], "4", 25, "counters"),
        "patched": (["--sass-metrics"], "2", 1, "instructions"),
    }
    jobs = {}
    for name, (flags, steps, _, _) in engines.items():
        record: Command = [context.gpufl, "record", "-o", context.store(name), *flags, "--"]
        jobs[name] = context.start(name, [*record, *python("rounds.py", steps)])
    losses = served.ask()["losses"]
    before = step_ms(served)

    with context.part("windows"):
        check_windows(context, served, before)
    result.note("ms a plain step", f"{before:.3f}")
    for name, (_, steps, rounds, section) in engines.items():
        with context.part(name):
            first = jobs[name].ask(timeout=25)
            result.equal(f"losses when {name}", first["losses"], losses[: int(steps)])
            later = step_ms(jobs[name], rounds)
            result.note(
                f"  ms a step in the first {steps}, then", f"{first['step_ms']:.1f}, {later:.3f}"
            )
            rows = inside(context, context.finish(jobs[name], name))[section]
            result.expect(f"  kernels with {section}", len(rows) >= 10, len(rows))
