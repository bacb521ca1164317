"""Long runs, and CUPTI going on and off under many threads."""

import subprocess

import pyarrow.compute as pc
from benchmark import usage
from harness import loops
from harness.context import Context
from harness.job import Command
from harness.recording import Recording
from harness.registry import check

ROUNDS, KERNELS_A_ROUND = 10, 3_000_000
GRAPH_KERNELS = 200
MOST_GROWTH = 32_000_000


def gpu_memory_bytes(pid: int) -> int:
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(",") for line in subprocess.check_output(query, text=True).splitlines())
    return sum(int(mebibytes) << 20 for owner, mebibytes in rows if int(owner) == pid)


def expect_no_stretched_kernel(context: Context, recording: Recording) -> None:
    """A switch lets later replays overwrite a graph's end times. Waiting for the GPU takes less."""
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


@check("gcc", timeout=90)
def switching(context: Context) -> None:
    """A job survives windows while six threads launch kernels and graphs."""
    result = context.result
    command = loops.command(context, "llllgg", 20_000, 20_000, 4)
    environment = {"GPUFL_SHIM_DEBUG": "1", **loops.crash_report(context)}
    job = context.start_with_shim("job", command, environment)
    job.next_facts()
    # A wide budget gives many windows.
    agent = context.start_agent(job, "--max-overhead", "5%")
    # Calls that are under way as tracing starts would count among the windows' losses.
    job.wait_for_message(": traced: ")
    launched = sum(job.ask()["kernels"] for _ in range(20))
    job.finish()
    agent.terminate()
    recording = context.finish(agent, "agent").recording
    windows = sum(row["state"] == "window" for row in recording.rows("coverage"))
    result.expect("windows", windows >= 10, windows)
    result.near("kernels, by their weights", recording.kernels().count, launched, 0.25)
    expect_no_stretched_kernel(context, recording)
    # A thread can be overtaken by a switch between its call's start and its launch.
    losses = recording.losses()
    result.expect("losses", sum(losses.values()) <= 6 * windows, losses)


def replay_whole(context: Context, command: Command, budget: str) -> tuple[Recording, int]:
    """Also returns how many kernels the job launched."""
    # Only an agent with no selection is there when CUDA starts.
    agent: Command = [context.gpufl, "agent", "--store", context.store("agent")]
    agent = [*agent, "--max-overhead", budget, "--shim-dir", context.folder / "shim"]
    running = context.start("agent", agent)
    running.wait_for_message("profiling into")
    environment = {"GPUFL_WHOLE_GRAPHS": "1", **loops.crash_report(context)}
    job = context.start_with_shim("job", command, environment)
    job.next_facts()
    launched = sum(job.ask()["kernels"] for _ in range(3))
    job.finish()
    running.terminate()
    return context.finish(running, "agent").recording, launched


@check("gcc", alone=True, timeout=40)
def graph_switches(context: Context) -> None:
    """A job that replays graphs survives a switch to whole ones for each graph that it builds."""
    command = loops.command(context, "gggb", 200_000, 100_000)
    recording, launched = replay_whole(context, command, "off")
    whole = recording.rows("graph_replays")
    context.result.expect("replays that were traced whole", len(whole) > 0, len(whole))
    counted = recording.kernels().count + sum(row["weight"] for row in whole) * GRAPH_KERNELS
    context.result.equal("kernels, by their weights", counted, launched)
    context.result.note("losses", recording.losses())


@check("gcc", alone=True, timeout=40)
def whole_graphs(context: Context) -> None:
    """Graphs that two threads keep building are traced whole, and every kernel is accounted for."""
    result = context.result
    command = loops.command(context, "gg", 200_000, 100_000)
    # Timing every node would cost about 7%, and whole graphs under 3%.
    recording, launched = replay_whole(context, command, "5%")
    whole = [row["weight"] for row in recording.rows("graph_replays")]
    result.share("replays that were traced whole", len(whole), launched / GRAPH_KERNELS, 0.5)
    result.note("  and that no window split", sum(whole))
    counted = recording.kernels().count + sum(whole) * GRAPH_KERNELS
    result.equal("kernels, by their weights", counted, launched)
    expect_no_stretched_kernel(context, recording)
    # A replay can be overtaken by a switch.
    losses = recording.losses()
    result.expect("losses", sum(losses.values()) <= launched / 1000, losses)
