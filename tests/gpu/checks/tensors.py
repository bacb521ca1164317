"""PyTorch's tensors: what holds memory, and the shapes and FLOP/s of matrix operators."""

import json
from typing import Any

from harness import expectations
from harness.context import Context, Run, python
from harness.registry import check

PRECISIONS = {"bfloat16": "bfloat16", "float32": "float32", "tf32": "tf32", "autocast": "float16"}


def report(context: Context, run: Run) -> Any:
    name = f"report-{run.recording.folder.stem}"
    command = [str(context.gpufl), "report", str(run.recording.folder), "--format", "json"]
    return json.loads(context.output(name, command))


def held_by(snapshot: Any, function: str) -> int:
    return sum(row["bytes"] for row in snapshot["lines"] if row["source"]["function"] == function)


@check("torch")
def memory_peak(context: Context) -> None:
    """With --memory, the peak is PyTorch's own, and an error has its line, size and holders."""
    result, run = context.result, context.record(python("tensor_memory.py"), "--memory")
    memory = report(context, run)["memory"]
    peak, error = memory["peaks"][0], memory["out_of_memory"][0]
    result.equal("peak, against max_memory_allocated", peak["allocated_bytes"], run.facts["peak"])
    result.equal("  its lines", sum(row["bytes"] for row in peak["lines"]), run.facts["peak"])
    result.equal("  under make_cache", held_by(peak, "make_cache"), run.facts["cache"])
    result.note("  by module", {row["path"]: row["bytes"] for row in peak["modules"]})
    result.equal("the error's function", error["source"]["function"], "ask_for_too_much")
    result.equal("  asked for", error["requested_bytes"], run.facts["asked"])
    result.equal("  allocated", error["allocated_bytes"], run.facts["allocated_at_error"])
    result.equal("  under make_cache", held_by(error, "make_cache"), run.facts["cache"])
    result.equal("notes on what is missing", memory["notes"], [])
    expectations.complete(result, run)


@check("torch")
def out_of_memory(context: Context) -> None:
    """Without --memory, a caught error has its line and size, and the report names the flag."""
    result, run = context.result, context.record(python("tensor_memory.py"))
    memory = report(context, run)["memory"]
    error = memory["out_of_memory"][0]
    result.equal("the error's function", error["source"]["function"], "ask_for_too_much")
    result.equal("  asked for", error["requested_bytes"], run.facts["asked"])
    result.expect(
        "the advice", any("--memory" in note for note in memory["notes"]), memory["notes"]
    )


@check("torch", alone=True)
def shapes(context: Context) -> None:
    """Products, attention and convolutions have their FLOPs, at the rate of CUDA's events."""
    result, run = context.result, context.record(python("products.py"))
    kernels, rows = run.recording.rows("operator_kernels"), report(context, run)["shapes"]
    for name, case in run.facts["cases"].items():
        own = [
            row
            for row in kernels
            if any(
                frame.function == name and frame.is_in("products.py")
                for frame in run.recording.stacks[row["stack_id"]]
            )
        ]
        result.equal(f"{name}: FLOPs", sum(row["flops"] or 0 for row in own), case["flops"])
        result.note("  kernels", sorted({row["name"][:60] for row in own}))
    for name, precision in PRECISIONS.items():
        with context.part(name):
            (row,) = (row for row in rows if row["source"]["function"] == name)
            result.equal(f"{name}: shapes", row["shapes"], "[4096, 4096] x [4096, 4096]")
            result.equal("  precision", row["precision"], precision)
            share = row["peak_share"]
            result.expect("  share of the peak", share is None or 0.3 < share < 1, share)
            # The events time autocast's casts too.
            if name != "autocast":
                rate = run.facts["cases"][name]["rate"]
                result.near("  FLOP/s, against events", row["flops_per_second"], rate, 0.1)
    result.equal("without a shape", [row["operator"] for row in rows if not row["shapes"]], [])
    expectations.complete(result, run)


@check("torch", alone=True, timeout=180)
def tensor_probe_cost(context: Context) -> None:
    """Shapes cost under 1 µs a launch where a fifth of the launches are products."""
    options = {"neither": ["--no-shapes"], "shapes": [], "memory": ["--no-shapes", "--memory"]}
    times: dict[str, list[int]] = {name: [] for name in options}
    for turn in range(3):
        for name, flags in options.items():
            run = context.record(python("tensor_loop.py"), *flags, name=f"{name}-{turn}")
            times[name].append(round(run.facts["launch_ns"]))
    context.result.note("ns a launch", times)
    added = {name: min(times[name]) - min(times["neither"]) for name in options}
    context.result.expect("ns that shapes add", added["shapes"] < 1000, added["shapes"])
    context.result.note("ns that --memory adds, for a small tensor and its free", added["memory"])
