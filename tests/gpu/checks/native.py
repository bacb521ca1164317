"""CUDA C++ with a static runtime and no frame pointers."""

import json

from harness import expectations, loops
from harness.context import Context
from harness.registry import check


@check("nvcc", alone=True, timeout=40)
def call_sites(context: Context) -> None:
    """Every way to launch gives exact counts, the right stack and the time that events measure."""
    result, program = context.result, context.compile("sites.cu")
    plain = context.start("plain", program).finish()
    run = context.record(program)
    result.equal("the program's result", run.facts["result"], plain["result"])

    kernels = run.recording.kernels().named("spin")
    sites = run.facts["sites"]
    result.equal("kernels", kernels.count, 1 + sum(site["count"] for site in sites))
    result.equal("kernels under first_launch", kernels.under("main", "first_launch").count, 1)
    for site in sites:
        name, profile = site["name"], kernels.under(site["name"])
        result.equal(f"kernels under {name}", profile.count, site["count"])
        result.near(
            "  ns, against events", profile.total, site["event_ns"], expectations.TIME_TOLERANCE
        )
    result.equal(
        "replayed kernels under their capture",
        kernels.under("replay_graph", "[graph]", "capture_nodes").count,
        kernels.under("replay_graph").count,
    )
    expectations.complete(result, run)

    folder = run.recording.folder
    report = json.loads(
        context.output("report", [context.gpufl, "report", folder, "--format=json"])
    )
    reported = [kernel for kernel in report["kernels"] if "spin" in kernel["name"]]
    result.equal("ns in the report", sum(kernel["total_ns"] for kernel in reported), kernels.total)
    folded = context.output("folded", [context.gpufl, "export", folder, "--format=folded"])
    exported = sum(int(line.rpartition(" ")[2]) for line in folded.splitlines())
    result.equal("ns in the folded stacks", exported, run.recording.gpu_time().total)

    listed = context.output("nvidia-smi", ["nvidia-smi", "-L"])
    uuids = {row["device_uuid"] for row in run.recording.rows("kernels", ["device_uuid"])}
    result.expect("a UUID that nvidia-smi lists", len(uuids) == 1 and min(uuids) in listed, uuids)


@check("nvcc", alone=True, timeout=40)
def launch_loop(context: Context) -> None:
    """Nothing is lost when one thread launches empty kernels as fast as it can."""
    result, program = context.result, context.compile("launch_loop.cu")
    plain = context.start("plain", program).finish()
    run = context.record(program)
    for label, facts in [("without gpufl", plain), ("recorded", run.facts)]:
        rate = facts["launches"] / facts["seconds"]
        result.note(f"launches a second, {label}", f"{rate:,.0f} ({1e6 / rate:.2f} µs each)")
    kernels = run.recording.kernels()
    result.equal("kernels", kernels.count, run.facts["launches"])
    result.equal("under launch_loop", kernels.under("launch_loop").count, run.facts["launches"])
    expectations.complete(result, run)


@check("nvcc")
def overlap(context: Context) -> None:
    """Kernels that overlap on one stream are busy time once, and export as a timeline."""
    result, run = context.result, context.record(context.compile("overlap.cu"))
    kernels, folder = run.recording.kernels(), run.recording.folder
    result.equal("kernels", kernels.count, run.facts["launches"])
    report = context.output("report", [context.gpufl, "report", folder, "--format=json"])
    [device] = json.loads(report)["devices"]
    figure = f"{device['busy_ns']} of {kernels.total}"
    result.expect("busy ns, below the kernels' sum", 0 < device["busy_ns"] < kernels.total, figure)
    rows = run.recording.rows("kernels", ["start", "duration_ns"])
    wall_ns = max(it["start"] + it["duration_ns"] for it in rows) - min(it["start"] for it in rows)
    result.expect("  and within the wall time", device["busy_ns"] <= wall_ns, wall_ns)
    trace = context.folder / "trace.pftrace"
    context.output("export", [context.gpufl, "export", folder, "--format=perfetto", "-o", trace])
    expectations.complete(result, run)


@check("gcc")
def address_sanitizer(context: Context) -> None:
    """A program with AddressSanitizer finds no leak, whether or not the shim is preloaded."""
    program = loops.build(context, "soak_graphs.c", "checked", options=["-fsanitize=address"])
    # CUDA needs addresses that the sanitizer would keep free.
    job = ["ASAN_OPTIONS=protect_shadow_gap=0", str(program), "0.5"]
    for way, unset in [("preloaded", []), ("injected", ["-u", "LD_PRELOAD"])]:
        kernels = context.record(["env", *unset, *job], name=way).recording.kernels()
        context.result.expect(f"{way}: kernels", kernels.count > 0, kernels.count)


@check("nvcc")
def memory(context: Context) -> None:
    """Copies, memsets, allocations and waits have exact sizes, and stand under their callers."""
    result, run = context.result, context.record(context.compile("memory.cu"))
    recording, facts = run.recording, run.facts
    transfers = recording.profile("transfers", "direction", "bytes")
    result.equal("bytes in all", transfers.total, sum(facts["bytes"].values()))
    rows = recording.rows("transfers")
    for site, kind in {
        "upload_pinned": ("host_to_device", "pinned", "device"),
        "upload_pageable": ("host_to_device", "pageable", "device"),
        "download_pinned": ("device_to_host", "device", "pinned"),
        "download_pageable": ("device_to_host", "device", "pageable"),
        "copy_on_device": ("device_to_device", "device", "device"),
    }.items():
        result.equal(f"bytes under {site}", transfers.under(site).total, facts["bytes"][site])
        kinds = {
            (row["direction"], row["source"], row["destination"])
            for row in rows
            if any(frame.function == site for frame in recording.stacks[row["stack_id"]])
        }
        result.equal("  direction, source, destination", kinds, {kind})
    memsets = transfers.under("fill_device").named("memset")
    result.equal("bytes under fill_device", memsets.total, facts["bytes"]["fill_device"])

    allocated = recording.profile("allocations", "api", "bytes").under("allocate_buffers")
    result.equal("bytes under allocate_buffers", allocated.total, facts["allocated"])
    waits = recording.profile("syncs", "api", "duration_ns")
    result.equal(
        "waits under wait_for_stream", waits.under("wait_for_stream").count, facts["waits"]
    )
    result.equal(
        "synchronous downloads that count as waits",
        waits.under("download_pageable").count,
        facts["repeats"],
    )
    expectations.complete(result, run)
