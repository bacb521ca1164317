"""CUPTI being given up and taken back, again and again, under jobs that never rest."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

from harness import loops, sessions
from harness.context import Context, python
from harness.registry import check

SECONDS = 25
MEAN_SECONDS_ON = 0.15
TRANSFER_PAUSES = 40
RANKS = 3
BUDGETS = ("off", "off", "1%", "1%")


def pause_often(context: Context, number: int, environment: dict[str, str]) -> None:
    name, budget = f"job{number}", BUDGETS[number]
    cores = ",".join(map(str, os.sched_getaffinity(0)))
    command = python("bench_worker.py", str(context.folder), cores, "launch_bound")
    job = context.start_with_shim(name, command, environment)
    context.result.equal(f"{name}'s broken workloads", job.next_facts()["broken"], {})
    job.ask("run launch_bound")
    agent = context.start_agent(job, "--max-overhead", budget, name=f"agent{number}")
    job.keep_running(2.5)
    pauses, end, draws = 0, time.monotonic() + SECONDS, random.Random(number)
    try:
        while time.monotonic() < end:
            context.set_tracing(job, False)
            context.set_tracing(job, True)
            pauses += 1
            job.keep_running(draws.expovariate(1 / MEAN_SECONDS_ON))
    finally:
        context.result.expect(f"{name}'s pauses, with budget {budget}", pauses >= SECONDS, pauses)
    job.finish()
    agent.terminate()
    states = context.finish(agent, f"agent{number}").recording.states()
    expected, ended = {"paused", "traced"}, sessions.ended(job)
    # A job in windows has no session to end at most of its pauses.
    least = pauses // 2 if budget == "off" else 1
    context.result.expect(f"{name}'s sessions ended", ended >= least, ended)
    context.result.expect(f"{name}'s coverage", expected <= set(states), states)


@check("torch", "gcc", alone=True, timeout=SECONDS + 60)
def pauses(context: Context) -> None:
    """Launch-bound training survives pause upon pause, traced exactly and on a budget."""
    environment = {**sessions.DEBUG, **loops.crash_report(context)}

    def attempt(number: int) -> None:
        with context.part(f"job{number}"):
            pause_often(context, number, environment)

    with ThreadPoolExecutor(len(BUDGETS)) as pool:
        list(pool.map(attempt, range(len(BUDGETS))))


@check("gcc", alone=True, timeout=60)
def pauses_in_transfers(context: Context) -> None:
    """No pause overtakes a copy or a memset, which would leave CUPTI a record with no end."""
    command = loops.command(context, "tt", 10**9, 10**9)
    job = context.start_with_shim("job", command, loops.crash_report(context))
    job.next_facts()
    agent = context.start_agent(job)
    job.send("")
    for _ in range(TRANSFER_PAUSES):
        context.set_tracing(job, True)
        job.keep_running(0.1)
        context.set_tracing(job, False)
    job.must_be_running()
    agent.terminate()
    recording = context.finish(agent, "agent").recording
    transfers, losses = recording.table("transfers", ["duration_ns"]), recording.losses()
    assert transfers
    context.result.expect("transfers", transfers.num_rows > TRANSFER_PAUSES, transfers.num_rows)
    context.result.equal("  with no times", transfers["duration_ns"].null_count, 0)
    context.result.note("losses", losses)


@check("torch", "gcc", alone=True, timeout=SECONDS + 45)
def pauses_in_collectives(context: Context) -> None:
    """Three ranks give right sums and do not hang, while their sessions end again and again."""
    result = context.result
    command = python("ranks.py", "pauses", str(RANKS), str(SECONDS + 40))
    job = context.start_with_shim("job", command, {**sessions.DEBUG, **loops.crash_report(context)})
    pids = [rank["pid"] for rank in job.next_facts()["ranks"]]
    agent = context.start_agent(job)
    job.send(f"sums {SECONDS}")
    end = time.monotonic() + SECONDS - 1

    def pause_until_end(pid: int) -> None:
        draws = random.Random(pids.index(pid))
        with context.part(f"pausing {pid}"):
            while time.monotonic() < end:
                context.set_tracing(job, False, pid)
                context.set_tracing(job, True, pid)
                job.keep_running(draws.expovariate(2 / MEAN_SECONDS_ON))

    with ThreadPoolExecutor(RANKS) as pool:
        list(pool.map(pause_until_end, pids))
    ended = [job.errors().count(f"[{pid}]{sessions.ENDED}") for pid in pids]
    result.expect("sessions ended in each rank", min(ended) >= SECONDS, ended)
    ranks = job.next_facts()["ranks"]
    result.expect("sums", all(rank["right"] and rank["rounds"] > SECONDS for rank in ranks), ranks)
    job.finish()
    agent.terminate()
    recording = context.finish(agent, "agent").recording
    last = [row for row in recording.rows("communicators") if row["state"] != "open"]
    counts = [row["collectives"] for row in last]
    is_level = len(counts) == RANKS and len(set(counts)) == 1
    result.expect("counts of collectives", is_level and counts[0] >= 4 * ranks[0]["rounds"], counts)
    result.note("losses", recording.losses())
