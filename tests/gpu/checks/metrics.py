"""Device metrics."""

from statistics import median

from harness.context import Context, python
from harness.registry import check

MIB = 1 << 20

# Our column, nvidia-smi's field, our units in one of its, and the relative tolerance. The two read
# at different moments, so only what a steady load holds still can agree closely.
FIELDS = [
    ("gpu_utilization_percent", "utilization.gpu", 1, 0.1),
    ("memory_utilization_percent", "utilization.memory", 1, 0.1),
    ("memory_used_bytes", "memory.used", MIB, 0.02),
    ("power_watts", "power.draw", 1, 0.15),
    ("power_limit_watts", "enforced.power.limit", 1, 0.001),
    ("temperature_celsius", "temperature.gpu", 1, 0.1),
    ("sm_clock_mhz", "clocks.sm", 1, 0.05),
    ("max_sm_clock_mhz", "clocks.max.sm", 1, 0),
    ("memory_clock_mhz", "clocks.mem", 1, 0.01),
]


def number(text: str) -> float | None:
    """None for what the driver refuses to tell, which nvidia-smi puts in brackets."""
    return None if text.startswith("[") else float(text)


@check("torch", alone=True, timeout=40)
def nvml(context: Context) -> None:
    """Under a steady load, the agent's readings agree with nvidia-smi's."""
    result = context.result
    job = context.start("job", python("service.py", "load"))
    job.next_facts()
    # Power and utilization are averages over about a second.
    job.keep_running(1.5)
    agent = context.start_agent(job, "--duration=4s", "--metrics-interval=500ms")
    query = ",".join(["uuid", *(field for _, field, _, _ in FIELDS)])
    smi = ["nvidia-smi", "--format=csv,noheader,nounits"]
    theirs: list[list[str]] = []
    while agent.running:
        lines = context.output("nvidia-smi", [*smi, f"--query-gpu={query}"]).splitlines()
        theirs += [line.split(", ") for line in lines]
        job.keep_running(0.3)
    apps = context.output("apps", [*smi, "--query-compute-apps=pid,used_memory"]).splitlines()
    recording = context.finish(agent, "agent").recording
    job.finish()

    ours = recording.rows("device_metrics")
    result.expect("readings", bool(ours), f"{len(ours)}, and {len(theirs)} by nvidia-smi")
    if not ours:
        return
    busiest = max(ours, key=lambda row: row["gpu_utilization_percent"] or 0)["device_uuid"]
    ours = [row for row in ours if row["device_uuid"] == busiest]
    theirs = [row for row in theirs if row[0] == busiest]
    for index, (column, _, scale, tolerance) in enumerate(FIELDS, start=1):
        measured = [row[column] for row in ours if row[column] is not None]
        reference = [value * scale for row in theirs if (value := number(row[index])) is not None]
        if measured and reference:
            result.near(column, median(measured), median(reference), tolerance)
        else:
            result.equal(f"{column} is known", bool(measured), bool(reference))

    held = [row["memory_used_bytes"] for row in recording.rows("process_metrics")]
    listed = number(dict(line.split(", ") for line in apps).get(str(job.pid), "[absent]"))
    if listed:
        result.near("the job's memory", max(filter(None, held), default=0), listed * MIB, 0.02)
    else:
        result.note("the job's memory, which nvidia-smi does not list", held[:1])
    hosts = recording.rows("host_metrics")
    result.expect("readings of the host", bool(hosts), len(hosts))


# The percentages between which each phase's median must lie.
EXPECTED_ACTIVITY = {
    "matmul": {"sm_active": (80, 100), "tensor_active": (50, 100)},
    "elementwise": {"sm_active": (80, 100), "tensor_active": (0, 2), "memory_bandwidth": (50, 100)},
    "idle": {"sm_active": (0, 2), "tensor_active": (0, 2), "memory_bandwidth": (0, 2)},
}
COUNTERS = ["sm_active", "sm_occupancy", "tensor_active", "memory_bandwidth"]


@check("torch", alone=True, timeout=40)
def activity(context: Context) -> None:
    """GPM's counters tell a bf16 product from an elementwise loop, while CUPTI traces both."""
    result = context.result
    job = context.start_with_shim("job", python("activity.py"))
    result.note("NVML's own answers", context.start("gpm", python("gpm_facts.py")).finish())
    job.next_facts()
    agent = context.start_agent(job, "--metrics-interval=250ms")
    phases = job.ask()
    agent.terminate()
    recording = context.finish(agent, "agent").recording
    job.finish()

    readings = recording.rows("device_metrics")
    measured = [row for row in readings if row["activity_ns"]]
    result.expect("readings with activity", bool(measured), f"{len(measured)} of {len(readings)}")
    if not measured:
        return
    busiest = max(measured, key=lambda row: row["sm_active_percent"] or 0)["device_uuid"]
    for phase, expected in EXPECTED_ACTIVITY.items():
        start, end = phases[phase]["start_ns"], phases[phase]["end_ns"]
        inside = [
            row
            for row in measured
            if row["device_uuid"] == busiest and start + row["activity_ns"] < row["time"] < end
        ]
        for counter in COUNTERS:
            values = [it for row in inside if (it := row[f"{counter}_percent"]) is not None]
            low, high = expected.get(counter, (0, 100))
            ok = bool(values) and low <= median(values) <= high
            result.expect(f"{phase}: {counter}", ok, [round(value, 1) for value in values])

    own = [row for row in recording.rows("process_metrics") if row["activity_ns"]]
    if own:
        peak = max(row["tensor_active_percent"] or 0 for row in own)
        shared = sum(row["gpu_shared"] for row in own)
        figure = f"{peak:.1f}% at most, and {shared} of {len(own)} readings are shared"
        result.expect("the job's own tensor activity", peak >= 50 and not shared, figure)
    else:
        others = max(row["other_processes"] for row in readings)
        result.note("NVML does not list the job by its pid. Processes that it lists", others)
