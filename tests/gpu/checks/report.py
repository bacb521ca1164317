"""What `gpufl report` concludes from real programs."""

import json
from pathlib import Path
from typing import Any

from harness import loops
from harness.context import Context, Run
from harness.registry import check

FAULTS = (
    "launch_bound",
    "wait_in_loop",
    "pageable_copies",
    "starved_input",
    "slow_host_code",
    "small_grid",
)


def report_of(context: Context, name: str, run: Run) -> Any:
    folder = run.recording.folder
    return json.loads(
        context.output(f"{name}-report", [context.gpufl, "report", folder, "--format=json"])
    )


def place(finding: Any) -> str:
    source = finding["source"] or {}
    return f"{finding['kind']} at {Path(source.get('file') or '').name}:{source.get('line')}"


@check("nvcc", alone=True, timeout=70)
def findings(context: Context) -> None:
    """Each planted fault leads the report with its line, and the mended program has no finding."""
    program = context.compile("faults.cu")
    for kind in FAULTS:
        for variant in ("planted", "mended"):
            name = f"{kind}-{variant}"
            run = context.record([*program, kind, variant], name=name)
            found = report_of(context, name, run)["findings"]
            if variant == "mended":
                context.result.equal("  mended", [place(finding) for finding in found], [])
                continue
            first = place(found[0]) if found else "no finding"
            context.result.equal(kind, first, f"{kind} at faults.cu:{run.facts['line']}")
            for finding in found:
                context.result.note(f"  {finding['share']:.0%} at stake", finding["evidence"])


@check("gcc", alone=True, timeout=30)
def neighbours(context: Context) -> None:
    """A job's gaps are idle beside a process that only holds a context, and not a busy one."""
    job = ["sh", "-c", 'echo | "$@"', "sh", *loops.command(context, "l", 20_000, 10_000)]
    neighbour = context.start("neighbour", [loops.build(context, "on_request.c", "on_request")])
    neighbour.next_facts()
    neighbour.keep_running(1.5)
    for name, is_idle in [("resting", True), ("spin", False)]:
        neighbour.ask(name)
        totals = report_of(context, name, context.record(job, name=name))["totals"]
        seconds = totals["idle_ns"] / 1e9
        context.result.expect(f"idle seconds, {name}", (seconds > 1) == is_idle, seconds)
    neighbour.ask("release")
    neighbour.finish()


@check("nvcc", timeout=60)
def occupancy(context: Context) -> None:
    """Blocks per SM equal cuOccupancyMaxActiveBlocksPerMultiprocessor, under each limit."""
    run = context.record(context.compile("occupancy.cu"))
    kernels = report_of(context, "occupancy", run)["kernels"]
    launches = {c["grid"][0]: c for kernel in kernels for c in kernel["configurations"]}
    expected = run.facts["blocks_per_sm"]
    context.result.equal("configurations", len(launches), len(expected))
    ours = {grid: launch["occupancy"] or {} for grid, launch in launches.items()}
    wrong = [
        f"{blocks} by the driver: {launches.get(grid)}"
        for grid, blocks in enumerate(expected, start=1)
        if ours.get(grid, {}).get("blocks_per_sm") != blocks
    ]
    context.result.expect("that differ", not wrong, "\n".join([str(len(wrong)), *wrong[:5]]))
    limits = {occupancy.get("limited_by") for occupancy in ours.values()}
    context.result.equal("limits", limits, {"warps", "registers", "shared_memory", "blocks"})
