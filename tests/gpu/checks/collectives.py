"""Real NCCL, with three ranks on one GPU: its calls, a planted delay and a planted hang."""

import json
import re
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness import sessions
from harness.context import Context, python
from harness.job import Command, Job
from harness.recording import Recording
from harness.registry import check

TIMEOUT = 85
RANKS = 3
# For each function of the workload: its collective, and the calls and bytes of all ranks.
FORMS = {
    "gathered": ["AllGather", 3, 3 * 4000],
    "grouped": ["AllReduce", 9, 3 * 2400],
    "exchanged": ["SendRecv", 6, 3 * 2000],
    "in_pair": ["AllReduce", 2, 2 * 8000],
    "replayed": ["AllReduce", 9, 9 * 12000],
}


def job_of(name: str) -> Command:
    return python("ranks.py", name, str(RANKS), str(TIMEOUT - 3))


def ask(context: Context, job: Job, request: str, timeout: float = 20) -> None:
    start = time.monotonic()
    right = [rank["right"] for rank in job.ask(request, timeout)["ranks"]]
    figure = f"{right}, after {time.monotonic() - start:.1f} s"
    context.result.expect(f"{job.name}: sums of `{request}`", all(right), figure)


def report(context: Context, name: str, label: str) -> Any:
    """The JSON report. The text is kept in the logs too."""
    command: Command = [context.gpufl, "report", context.store(name)]
    context.output(f"{name}-{label}-text", command)
    return json.loads(context.output(f"{name}-{label}", [*command, "--format=json"]))


def function(row: Any) -> str | None:
    return str(row["source"]["function"]) if row["source"] else None


def expect_missing(context: Context, name: str) -> None:
    """Expects the report and `top` to say that the others wait for rank 1."""
    result, hangs = context.result, report(context, name, "hang")["hangs"]
    result.equal(f"{name}: verdicts", [hang["hung"] for hang in hangs], [False])
    ranks = [rank for hang in hangs for rank in hang["ranks"]]
    result.equal(
        f"{name}: ranks",
        [(rank["rank"], rank["state"], function(rank)) for rank in ranks],
        [("1", "asleep", "read_batch"), ("0", "waiting", "is_right"), ("2", "waiting", "is_right")],
    )
    for rank in ranks:
        frames = rank["frames"]
        result.note(f"  rank {rank['rank']}", [frame[:60] for frame in frames[:2] + frames[-4:]])
    top = context.output(f"{name}-top", [context.gpufl, "top", context.store(name), "--once"])
    result.expect(f"{name}: top", "rank 1 (pid" in top and "read_batch" in top, top[:300])


def note_rows(context: Context, name: str, recording: Recording) -> None:
    """Keeps what is needed to see why a verdict was wrong."""
    rows = recording.rows("communicators")
    (context.folder / f"{name}-communicators.txt").write_text("\n".join(map(str, rows)))
    calls = Counter(row["collective"] for row in recording.rows("collectives"))
    context.result.expect(f"{name}: kernels by call", calls["AllReduce"] > 0, dict(calls))
    context.result.note(f"{name}: losses", recording.losses())


def under_record(context: Context) -> None:
    result, name = context.result, "record"
    record: Command = [context.gpufl, "record", "-o", context.store(name), "--"]
    job = context.start(name, [*record, *job_of(name)], sessions.DEBUG)
    result.note("NCCL", job.next_facts()["ranks"][0]["nccl"])
    ask(context, job, "forms")
    ask(context, job, "steps 24 0.2 0")
    job.keep_running(2)
    findings = report(context, name, "delay")["findings"]
    late = [(it["evidence"][:6], function(it)) for it in findings if it["kind"] == "straggler"]
    result.equal("record: the late rank", late, [("Rank 1", "preprocess")])
    result.note("  all findings", [(it["kind"], it["evidence"]) for it in findings])
    job.send("hang")
    job.keep_running(18)
    with context.part("record: the wait"):
        expect_missing(context, name)
    ask(context, job, "go on")
    ask(context, job, "replayed", timeout=10)
    recording = context.finish(job, name).recording
    note_rows(context, name, recording)
    final = report(context, name, "end")
    result.equal("record: hangs once it has finished", final["hangs"], [])
    came = (final["late_rank"] or {}).get("ranks", [])
    late = [(rank["rank"], function(rank)) for rank in came if rank["missing"]]
    result.equal("record: the rank that came in the end", late, [("1", "read_batch")])
    rows = {function(row): row for row in final["collectives"]}
    for form, expected in FORMS.items():
        found = [rows.get(form, {}).get(key) for key in ("name", "count", "bytes")]
        result.equal(f"record: {form}", found, expected)
    sizes = [rows.get(form, {}).get("ranks") for form in ("plain", "in_pair")]
    result.equal("record: sizes of the world and of a split", sizes, [RANKS, 2])
    unseen = [row for row in final["collectives"] if not row["name"]]
    result.equal("record: kernels with no call", unseen, [])


def metrics(agent: Job, name: str) -> dict[str, float]:
    """By rank, for the communicator that all ranks are in."""
    address = re.findall(r"http://[^/\s]+", agent.errors())[0]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"{address}/metrics", timeout=5).read().decode()
    samples = re.findall(
        rf'^gpufl_nccl_{name}.*rank="(\d+)".*communicator="(\w+)"}} (.*)', page, re.M
    )
    world = {communicator for rank, communicator, _ in samples if rank == str(RANKS - 1)}
    return {rank: float(value) for rank, communicator, value in samples if communicator in world}


def under_windows(context: Context) -> None:
    result, name = context.result, "agent"
    job = context.start_with_shim("job", job_of(name), sessions.DEBUG)
    job.next_facts()
    # These are counted before any agent listens.
    ask(context, job, "steps 2 0 0")
    agent = context.start_agent(job, "--listen", "0", budget="1%")
    ask(context, job, "steps 30 0.05 3000")
    result.note("agent: sessions opened and ended", (sessions.opened(job), sessions.ended(job)))
    job.send("hang")
    start = time.monotonic()
    with context.part("agent: the metric"):
        while metrics(agent, "missing_seconds").get("1", 0) < 30 and time.monotonic() < start + 36:
            job.keep_running(0.5)
        missing, counts = metrics(agent, "missing_seconds"), metrics(agent, "collectives_total")
        late = [rank for rank, seconds in missing.items() if seconds]
        result.expect("agent: gpufl_nccl_missing_seconds", late == ["1"], missing)
        leads = [counts[rank] - counts["1"] for rank in "012"]
        result.expect("agent: gpufl_nccl_collectives_total", leads == [1, 0, 1], counts)
        result.note("agent: gpufl_nccl_asleep_seconds", metrics(agent, "asleep_seconds"))
    result.note("  the same in the hang", (sessions.opened(job), sessions.ended(job)))
    job.keep_running(2.5)
    agent.terminate()
    recording = context.finish(agent, name).recording
    # The shim may have been waiting for the driver meanwhile.
    ask(context, job, "go on")
    job.finish()
    result.expect("agent: coverage", "sampled" in recording.states(), recording.states())
    note_rows(context, name, recording)
    expect_missing(context, name)


@check("torch", alone=True, timeout=TIMEOUT)
def late_and_missing_ranks(context: Context) -> None:
    """NCCL's calls have their bytes, and a late or stuck rank is named, exactly and in windows."""

    def attempt(part: Any) -> None:
        with context.part(part.__name__):
            part(context)

    with ThreadPoolExecutor() as pool:
        list(pool.map(attempt, (under_record, under_windows)))


@check("torch", alone=True, timeout=TIMEOUT)
def unfinished_collective(context: Context) -> None:
    """Every rank calls a collective, which cannot finish while rank 1's stream is held up."""
    result, name = context.result, "record"
    record: Command = [context.gpufl, "record", "-o", context.store(name), "--"]
    job = context.start(name, [*record, *job_of(name)], sessions.DEBUG)
    job.next_facts()
    ask(context, job, "steps 2 0 0")
    job.send("held_up 30")
    job.keep_running(24)
    hangs = report(context, name, "wait")["hangs"]
    states = [[rank["state"] for rank in hang["ranks"]] for hang in hangs]
    result.equal("all ranks wait", states, [["waiting"] * RANKS])
    right = [rank["right"] for rank in job.next_facts(timeout=40)["ranks"]]
    result.expect("sums", all(right), right)
    readings = context.finish(job, name).recording.rows("device_metrics")
    keys = ("gpu_utilization_percent", "memory_utilization_percent")
    result.note("utilization", Counter(str([row[key] for key in keys]) for row in readings))
    result.equal("hangs once it has finished", report(context, name, "end")["hangs"], [])
