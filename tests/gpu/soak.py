#!/usr/bin/env python3
"""Runs many jobs under one agent on a real GPU, and fails if any is harmed.

  jobs     many short jobs, under the agent's default settings
  pauses   long jobs that are traced exactly, and are paused and resumed without a break
  windows  long jobs under a wider budget, so that windows come every few seconds

The jobs train, copy on other threads, and build and replay graphs. Each checks its own results.
Run it as root, with a Python that has pyarrow. The agent sees only the soak's own processes.
"""

import argparse
import math
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path

import check
import pyarrow.parquet as pq
from benchmark import usage
from harness import loops, sessions
from harness.context import Context, python
from harness.job import Command, Facts, Job, JobError
from harness.recording import Recording
from harness.registry import Check

BUDGETS = {"jobs": None, "pauses": "off", "windows": "3%"}
IN_NAMESPACE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
NAMESPACE_MARK = "SOAK_HAS_PID_NAMESPACE"
MEAN_SECONDS_ON = 0.05
GRACE_SECONDS = 75
"""A job that hangs ends itself after 60 s."""
SESSIONS_AN_HOUR = 60
"""The most that the default budget allows, once a job has had its first windows."""
MOST_GROWTH_AN_HOUR = 10e6
MOST_GPU_GROWTH = 0.7e6
"""A session. The shim's ration of sessions rests on it."""
LEAST_SESSIONS_FOR_GROWTH = 20
LEAST_SESSIONS_FOR_GPU_GROWTH = 1000
"""Each open session holds 14 MB for a while, which hides the leak of fewer."""


@dataclass
class Outcome:
    """What is known of one job. It is filled in as the job runs."""

    facts: Facts = field(default_factory=dict)
    sessions: int = 0
    stays: int = 0
    """The sessions after which CUPTI stayed."""
    resident: dict[int, int] = field(default_factory=dict)
    """The job's resident bytes, by the number of sessions that had ended."""
    unanswered: int = 0
    harm: str | None = None

    def growth(self) -> float | None:
        """Bytes a session. The first third is left out, as the job is still loading then."""
        later = {n: size for n, size in self.resident.items() if size and 3 * n > self.sessions}
        if self.sessions < LEAST_SESSIONS_FOR_GROWTH or len(later) < 2:
            return None
        return statistics.linear_regression(list(later), list(later.values())).slope


def harm(facts: Facts, expected: float) -> str | None:
    """How a job that has ended was harmed, if it was."""
    status = facts["status"]
    if status == -signal.SIGALRM:
        return "hung"
    if status:
        return f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
    if not math.isclose(facts.get("result", math.nan), expected, rel_tol=1e-4):
        return f"gave {facts.get('result')}, not {expected}"
    return None


def last_facts(forker: Job, seconds: float) -> Facts:
    facts: Facts = {}
    while "status" not in facts:
        facts |= forker.next_facts(seconds + GRACE_SECONDS)
    return facts


class Soak:
    def __init__(self, context: Context, options: argparse.Namespace) -> None:
        self.context, self.options = context, options
        self.end = time.monotonic() + options.time_limit
        self.outcomes: list[Outcome] = []
        self.gpu = Outcome()
        """The whole GPU's memory, by the sessions of all jobs."""
        self.expected = math.nan

    def run(self) -> None:
        forkers = self._start_forkers()
        self._run_reference(forkers[0])
        agent = self._start_agent()
        with ThreadPoolExecutor(len(forkers)) as pool:
            lanes = [pool.submit(self._run_jobs, forker) for forker in forkers]
            progress = time.monotonic()
            while wait(lanes, timeout=0.2).not_done:
                if time.monotonic() > self.end or not agent.running or self._has_its_sessions():
                    (self.context.folder / "stop").touch()
                self._measure_gpu()
                if time.monotonic() > progress + 20:
                    progress = time.monotonic()
                    print(self._totals(), flush=True)
        self._report()
        for lane in lanes:
            with self.context.part("a lane of jobs"):
                lane.result()
        agent.must_be_running()
        agent.terminate()
        agent.finish()
        self._report_tracing(Recording(self.context.store("agent")))

    def _start_forkers(self) -> list[Job]:
        context, command = self.context, python("soak_forks.py")
        environment = {**sessions.DEBUG, **loops.crash_report(context)}
        if self.options.native or self.options.graphs:
            source = "soak_graphs.c" if self.options.graphs else "soak_native.c"
            command = [*command, loops.build(context, source, "native")]
        if self.options.cupti:
            environment["GPUFL_CUPTI_PATH"] = str(self.options.cupti.resolve())
        names = (f"lane{number}" for number in range(self.options.parallel))
        forkers = [context.start_with_shim(name, command, environment) for name in names]
        for forker in forkers:
            forker.next_facts()
        return forkers

    def _run_reference(self, forker: Job) -> None:
        """A job with no agent gives the right result, and shows that the workload is sound."""
        forker.send("0")
        facts = last_facts(forker, 0)
        self.expected = facts.get("result", math.nan)
        if fault := harm(facts, self.expected):
            raise JobError(f"with no agent, the job {fault}:\n{forker.errors()[-4000:]}")

    def _start_agent(self) -> Job:
        context = self.context
        command: Command = [context.gpufl, "agent", "--store", context.store("agent")]
        command = [*command, "--shim-dir", context.folder / "shim"]
        # Only an agent with no selection is there when CUDA starts. It stays in its PID namespace.
        if os.getpid() != 1 or NAMESPACE_MARK not in os.environ:
            command = [*command, "--pid", str(os.getpid())]
            context.result.note("the agent", "selects by pid, and misses a job's first moments")
        if budget := self.options.max_overhead or BUDGETS[self.options.part]:
            command = [*command, "--max-overhead", budget]
        agent = context.start("agent", command)
        agent.wait_for_message("profiling into")
        return agent

    def _measure_gpu(self) -> None:
        if self.options.part != "jobs" and shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
            used = sum(map(int, subprocess.check_output(query).split())) << 20
            if not self._is_stopping():
                self.gpu.sessions = self._sessions()
                self.gpu.resident[self.gpu.sessions] = used

    def _sessions(self) -> int:
        return sum(outcome.sessions for outcome in self.outcomes)

    def _has_its_sessions(self) -> bool:
        return bool(self.options.part != "jobs" and self._sessions() >= self.options.sessions)

    def _is_stopping(self) -> bool:
        return (self.context.folder / "stop").exists()

    def _run_jobs(self, forker: Job) -> None:
        while not self._is_stopping() and len(self.outcomes) < self.options.jobs:
            outcome, seen = Outcome(), len(forker.errors())
            self.outcomes.append(outcome)
            try:
                self._run_job(forker, outcome, seen)
                outcome.harm = harm(outcome.facts, self.expected)
            except JobError:
                outcome.harm = "hung past its own alarm"
                raise
            finally:
                errors = forker.errors()[seen:]
                outcome.sessions = errors.count(sessions.ENDED)
                outcome.stays = errors.count(sessions.STAYS)
                if outcome.harm:
                    name = f"job{outcome.facts.get('pid')}"
                    (self.context.folder / f"{name}-harmed.txt").write_text(errors)
                    tail = "\n".join(line[:200] for line in errors.splitlines()[-30:])
                    print(f"{name} {outcome.harm}:\n{tail}", flush=True)

    def _run_job(self, forker: Job, outcome: Outcome, seen: int) -> None:
        is_short = self.options.part == "jobs"
        seconds = self.options.job_seconds if is_short else self.options.time_limit
        outcome.facts = forker.ask(str(seconds))
        while not is_short and not self._is_stopping():
            try:
                size = usage.resident_bytes(outcome.facts["pid"])
            except OSError:
                break
            outcome.sessions = forker.errors().count(sessions.ENDED, seen)
            outcome.resident[outcome.sessions] = size
            if self.options.part == "pauses":
                time.sleep(random.expovariate(1 / MEAN_SECONDS_ON))
                self._pause_and_resume(forker, outcome)
            else:
                time.sleep(0.2)
        outcome.facts |= last_facts(forker, seconds if is_short else 0)

    def _pause_and_resume(self, forker: Job, outcome: Outcome) -> None:
        for on in (False, True):
            try:
                self.context.set_tracing(forker, on)
            except JobError:
                outcome.unanswered += 1

    def _totals(self) -> str:
        harmed = sum(bool(outcome.harm) for outcome in self.outcomes)
        return f"{len(self.outcomes)} jobs, {harmed} harmed, {self._sessions()} sessions ended"

    def _report(self) -> None:
        result, outcomes = self.context.result, self.outcomes
        harmed = [f"job{it.facts.get('pid')} {it.harm}" for it in outcomes if it.harm]
        figure = "\n".join([f"{len(harmed)} of {len(outcomes)}", *harmed[:20]])
        result.expect("jobs harmed", not harmed, figure)
        result.expect("sessions ended", self._sessions() > 0, self._sessions())
        result.note("sessions after which CUPTI stayed", sum(it.stays for it in outcomes))
        if time.monotonic() > self.end:
            result.note("stopped by", "the time limit")
        if self.options.part == "pauses":
            result.note("pauses and resumes that failed", sum(it.unanswered for it in outcomes))
        if growths := [growth for it in outcomes if (growth := it.growth()) is not None]:
            each = statistics.median(growths)
            spread = f"from {min(growths) / 1e3:.0f} to {max(growths) / 1e3:.0f} by job"
            result.note("growth a session", f"{each / 1e3:.0f} KB, {spread}")
            hourly = each * SESSIONS_AN_HOUR
            label = "growth an hour at the default budget"
            result.expect(label, hourly < MOST_GROWTH_AN_HOUR, f"{hourly / 1e6:.1f} MB")
        leak = self.gpu.growth()
        if leak is not None and self.gpu.sessions >= LEAST_SESSIONS_FOR_GPU_GROWTH:
            result.expect("GPU memory a session", leak < MOST_GPU_GROWTH, f"{leak / 1e3:.0f} KB")

    def _report_tracing(self, recording: Recording) -> None:
        # One file at a time, since there can be more kernels than fit in memory.
        traced: set[int] = set()
        for file in recording.folder.glob("kernels/*/*.parquet"):
            traced.update(pq.ParquetFile(file).read(["pid"])["pid"].unique().to_pylist())
        result = self.context.result
        result.expect("jobs with kernels in the store", bool(traced), len(traced))
        rows = recording.rows("coverage", ["state", "detail"])
        details = {row["detail"] or "" for row in rows if row["state"] == "traced"}
        result.note("CUPTI", "\n".join(sorted(details)[:3]))
        result.note("coverage", recording.states())
        result.note("losses", recording.losses())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("part", choices=list(BUDGETS))
    add("--jobs", type=int, default=1000, help="stop after this many jobs (default: 1000)")
    add("--job-seconds", type=float, default=1, help="jobs: after its first round (default: 1)")
    add("--sessions", type=int, default=20_000, help="pauses, windows: stop after (default: 20000)")
    add("--time-limit", type=float, default=480, metavar="SECONDS", help="(default: 480)")
    add("--parallel", type=int, default=12, help="jobs at a time (default: 12)")
    add("--max-overhead", metavar="PERCENT", help="the agent's budget, in place of the part's")
    add("--native", action="store_true", help="run a C program in place of PyTorch")
    add("--graphs", action="store_true", help="run one that uses graphs in a random order")
    add("--cupti", type=Path, metavar="PATH", help="the CUPTI to use; implies --native")
    add("--by-pid", action="store_true", help="make no PID namespace, and select the jobs by pid")
    options = check.parse_with_common_options(parser)
    if min(options.jobs, options.sessions, options.parallel, options.time_limit) <= 0:
        parser.error("--jobs, --sessions, --parallel and --time-limit must be above zero")
    if options.cupti and not options.cupti.exists():
        parser.error(f"{options.cupti} does not exist")
    # PyTorch brings a CUPTI of its own.
    options.native |= bool(options.cupti)
    return options


def main() -> int:
    options = parse_arguments()
    is_inside = options.by_pid or NAMESPACE_MARK in os.environ
    if not is_inside and subprocess.run([*IN_NAMESPACE, "true"], check=False).returncode == 0:
        os.environ[NAMESPACE_MARK] = "1"
        os.execvp(IN_NAMESPACE[0], [*IN_NAMESPACE, sys.executable, *sys.orig_argv[1:]])

    def body(context: Context) -> None:
        Soak(context, options).run()

    timeout = options.time_limit + options.job_seconds + GRACE_SECONDS + 20
    soak = Check(options.part, "soak", "", body, needs=(), alone=True, timeout=timeout)
    return check.run([soak], options.gpufl, options.out, timeout)


if __name__ == "__main__":
    sys.exit(main())
