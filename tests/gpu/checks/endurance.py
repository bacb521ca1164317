"""Long runs, and windows under many threads."""

import subprocess

import pyarrow.compute as pc
from benchmark import usage
from harness import loops, sessions
from harness.context import Context
from harness.recording import Recording
from harness.registry import check

ROUNDS, KERNELS_A_ROUND = 10, 3_000_000
MOST_GROWTH = 32_000_000


def gpu_memory_bytes(pid: int) -> int:
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(",") for line in subprocess.check_output(query, text=True).splitlines())
    return sum(int(mebibytes) << 20 for owner, mebibytes in rows if int(owner) == pid)


def expect_no_stretched_kernel(context: Context, recording: Recording) -> None:
    """A later replay can overwrite a graph's end times. Waiting for the GPU takes less."""
    columns = ["start", "duration_ns", "launched", "correlation_id", "graph_id", "graph_node_id"]
    rows = recording.table("kernels", columns)
    assert rows
    context.result.note("kernels stored", rows.num_rows)
    stretched = rows.filter(pc.field("duration_ns") > 100_000_000)
    context.result.equal("empty kernels that took over 100 ms", stretched.num_rows, 0)
    for row in stretched.slice(0, 5).to_pylist():
        context.result.note("  one of them", row)


@check("gcc", timeout=200)
def long_run(context: Context) -> None:
    """30 million graph kernels leave memory flat, and have valid times to the end."""
    result, store = context.result, context.store("record")
    command = loops.command(context, "g", KERNELS_A_ROUND, 600_000)
    record = context.start("record", [context.gpufl, "record", "-o", store, "--", *command])
    pid = record.next_facts()["pid"]
    readings = []
    for _ in range(ROUNDS):
        record.ask()
        own = (usage.resident_bytes(process, "RssAnon") for process in (pid, record.pid))
        readings.append((gpu_memory_bytes(pid), *own))
    recording = context.finish(record, "record").recording
    names = ("the job's GPU memory", "the job's host memory", "gpufl's memory")
    for name, sizes in zip(names, zip(*readings, strict=True), strict=True):
        half = ROUNDS // 2
        ok = sizes[0] > 0 and min(sizes[-3:]) - max(sizes[:half]) < MOST_GROWTH
        result.expect(f"{name} after each round, MB", ok, [round(size / 1e6) for size in sizes])
    kernels = recording.table("kernels", ["start", "duration_ns", "launched"])
    assert kernels
    result.equal("kernels", kernels.num_rows, ROUNDS * KERNELS_A_ROUND)
    valid = (pc.field("duration_ns") > 0) & (pc.field("start") >= pc.field("launched"))
    result.equal("  with valid times", kernels.filter(valid).num_rows, kernels.num_rows)
    result.equal("losses", recording.losses(), {})
    result.note("bytes a kernel", f"{usage.bytes_per_kernel(recording):.1f}")


@check("gcc", alone=True, timeout=90)
def windows(context: Context) -> None:
    """A job survives windows while six threads launch kernels and graphs."""
    result = context.result
    command = loops.command(context, "llllgg", 20_000, 20_000, 4)
    environment = {**sessions.DEBUG, **loops.crash_report(context)}
    job = context.start_with_shim("job", command, environment)
    job.next_facts()
    # A wide budget gives many windows.
    agent = context.start_agent(job, "--max-overhead", "10%")
    sessions.wait(job, until_open=True)
    job.keep_running(0.5)
    launched = sum(job.ask()["kernels"] for _ in range(20))
    job.finish()
    agent.terminate()
    recording = context.finish(agent, "agent").recording
    count = sum(row["state"] == "window" for row in recording.rows("coverage"))
    result.expect("windows", count >= 5, count)
    result.expect("sessions ended", sessions.ended(job) >= count, sessions.ended(job))
    # The run's end falls anywhere between two windows.
    result.near("kernels, by their weights", recording.kernels().count, launched, 0.1)
    expect_no_stretched_kernel(context, recording)
    result.equal("losses", recording.losses(), {})
