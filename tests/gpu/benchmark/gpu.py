"""What each tool costs a job, and how much of the job it accounts for.

A launch-bound job's speed differs by tens of percent between processes, and drifts within one. So
where a tool can be switched, the job runs without a break while the tool goes on and off, and each
slice with it is compared with the two beside it. Otherwise processes take turns.
Both gpufl and the floor finalize CUPTI as they go off, so it is absent from those two slices.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import loops, sessions
from harness.context import NO_CAPABILITIES, Context, python
from harness.job import Command, Facts, Job, JobError
from harness.recording import Recording

from benchmark import accuracy, peers, stats, summary, turns, usage, windows
from benchmark.accuracy import Profile, Seen
from benchmark.stats import Overhead, Span
from benchmark.turns import ask

USUAL_WORKLOADS = ("launch_loop", "gpu_bound", "launch_bound", "graph", "decoder")
WORKLOADS = (*USUAL_WORKLOADS, "short_loop")
TOOLS = ("floor", "agent", "record", "no-ebpf", "shim", "torch.profiler")
SLICE_SECONDS = 0.15
LONG_SLICE_SECONDS = 0.9
"""For the workloads whose steps take 50 ms or more."""
SWITCH_SECONDS = 0.12
"""Left out after each switch, since CUPTI sets up its buffers in the next step."""
RARE_WINDOWS = "0.01%"
"""A budget at which minutes pass between two windows."""
LEASE_SECONDS = 5
"""A job stays exact for this long after `record` has ended."""
WARM_UP_SECONDS = 8
"""Of `record`, in which it meets the stacks and spends its first 50 ms of flushes after waits."""
PROFILER_PAIRS = 3
PARTS = 5
EXACT_SECONDS = 3
"""Of `record`, on each side of the agent's unbroken run."""


@dataclass(frozen=True)
class Options:
    workloads: Sequence[str]
    tools: Sequence[str]
    pairs: Mapping[str, int]
    processes: int
    cores: Sequence[int]
    peers: Mapping[str, Path]
    agent_seconds: Mapping[str, float]


class Bench:
    def __init__(self, context: Context, options: Options) -> None:
        self.context, self.options = context, options
        self.workloads = list(options.workloads)
        self.rows: list[Facts] = []
        self.usage: list[Facts] = []
        self.accuracy: list[Facts] = []
        self._costs: dict[tuple[str, str], summary.Cost] = {}
        self._seen: dict[tuple[str, str], Seen] = defaultdict(Seen)
        self._steps: dict[tuple[str, str], list[list[Span]]] = defaultdict(list)
        loops.build(context, "bench_loops.c", "loops.so")
        loops.build(context, "bench_floor.c", "floor.so")
        cores = ",".join(map(str, options.cores))
        self._command = python("bench_worker.py", str(context.folder), cores, *options.workloads)
        self.jobs = {"none0": context.start("none0", self._command)}
        for number in range(options.processes if "shim" in options.tools else 0):
            if number:
                self.jobs[f"none{number}"] = context.start(f"none{number}", self._command)
            self.jobs[f"shim{number}"] = self._start_with_shim(f"shim{number}")
        if {"floor", "torch.profiler"} & set(options.tools):
            self.jobs["floor"] = context.start("floor", self._command)
        if "agent" in options.tools:
            self.jobs["agent"] = self._start_with_shim("agent-job")
        if {"record", "no-ebpf"} & set(options.tools):
            self.jobs["record"] = self._start_with_shim("record-job")
        self._peers = {
            name: peers.recognize(library, context.folder / f"{name}-logs", options.cores)
            for name, library in options.peers.items()
        }
        for name, peer in self._peers.items():
            self.jobs[name] = context.start(name, self._command, peer.environment)

    def _start_with_shim(self, name: str) -> Job:
        environment = {**sessions.DEBUG, **loops.crash_report(self.context)}
        return self.context.start_with_shim(name, [*NO_CAPABILITIES, *self._command], environment)

    def stages(self) -> Iterator[Callable[[], None]]:
        """They are apart so that one that fails does not take the others with it."""
        for name in list(self.jobs):
            yield partial(self._wait_for, name)
        tools = self.options.tools
        if "floor" in tools:
            yield self._floor
        yield from (partial(self._record, tool) for tool in ("record", "no-ebpf") if tool in tools)
        if "shim" in tools:
            yield from (self._idle_shim, self._paused_and_left, self._between_windows)
        if "agent" in tools:
            yield from (partial(self._agent, workload) for workload in self.workloads)
        for peer in self._peers:
            yield partial(self._peer, peer)
            yield partial(self._read_peer, peer)
        if "torch.profiler" in tools:
            yield self._profiler

    def _wait_for(self, name: str) -> None:
        job = self.jobs.pop(name)
        broken = job.next_facts(timeout=60 if name in self.options.peers else 180)["broken"]
        if name == "none0":
            self.workloads = [workload for workload in self.workloads if workload not in broken]
        if name == "none0" or not set(broken) & set(self.workloads):
            self.jobs[name] = job
        if broken:
            raise JobError(f"{name} cannot run {broken}")

    def _note(self, tool: str, workload: str, ratios: Sequence[float], base_ns: float) -> None:
        overhead = Overhead.of(ratios)
        self._costs[tool, workload] = summary.Cost(overhead, base_ns)
        row = {"tool": tool, "workload": workload, "overhead": str(overhead)}
        self.rows.append({**row, "step without, ms": round(base_ns / 1e6, 3), "ratios": ratios})
        print(*row.values(), f"of {base_ns / 1e6:.3f} ms", flush=True)

    def _run(self, job: Job, workload: str) -> None:
        """One workload can slow the next by a tenth, until another process has had the GPU."""
        turns.take(self.jobs["none0"], workload)
        ask(job, f"run {workload}")

    def _alternate(
        self, job: Job, tool: str, workload: str, switch: Callable[[bool], None], pairs: int
    ) -> None:
        """The job must be running with the tool off, and is left stopped."""
        spans = []
        for index in range(2 * pairs + 1):
            if index:
                switch(index % 2 == 1)
                time.sleep(SWITCH_SECONDS)
            seconds = LONG_SLICE_SECONDS if workload in ("gpu_bound", "decoder") else SLICE_SECONDS
            start = time.time_ns()
            time.sleep(seconds)
            spans.append((start, time.time_ns()))
        steps = ask(job, "stop")["steps"]
        slices = [stats.inside(steps, span) for span in spans]
        self._steps[tool, workload] += slices[1::2]
        ratios = stats.sandwiched([stats.mean_ns(part) for part in slices])
        self._note(tool, workload, ratios, stats.mean_ns([s for part in slices[::2] for s in part]))

    def _in_process(self, tool: str, workload: str, pairs: int) -> None:
        job, seen = self.jobs["floor"], self._seen[tool, workload]

        def switch(on: bool) -> None:
            facts = ask(job, f"set {tool if on else 'off'}")
            if not on:
                seen.steps += facts["steps"]
                seen.kernels += facts["kernels"]
                seen.ns += facts["ns"]

        self._run(job, workload)
        self._alternate(job, tool, workload, switch, pairs)

    def _floor(self) -> None:
        for workload in self.workloads:
            if workload == "launch_loop":
                self._in_process("callbacks", workload, self.options.pairs[workload])
            self._in_process("floor", workload, self.options.pairs[workload])

    def _profiler(self) -> None:
        # It keeps CUPTI to itself, so it comes last. It is slow to stop, and its cost is plain.
        for workload in self.workloads:
            if workload != "launch_loop":
                self._in_process("torch.profiler", workload, PROFILER_PAIRS)

    def _agent(self, workload: str) -> None:
        if not self.jobs["agent"].running:
            self.jobs["agent"] = self._start_with_shim(f"agent-job-for-{workload}")
            self._wait_for("agent")
        job = self.jobs["agent"]
        # One process serves for all three, since a kernel's time can differ between two.
        before = self._exact(job, "before", workload)
        time.sleep(LEASE_SECONDS)
        recording, steps = self._steady(job, workload)
        after = self._exact(job, "after", workload)

        def compare(steps: Sequence[Span]) -> Facts:
            return accuracy.compare(accuracy.read(self.context, recording, steps), before, after)

        # The parts show whether an error lies in the first windows, or in all.
        size = math.ceil(len(steps) / PARTS)
        parts = (compare(steps[at : at + size]) for at in range(0, len(steps), size))
        by_part = " ".join(part["against record"] for part in parts)
        self.accuracy.append({"workload": workload, **compare(steps), "by part": by_part})

    def _start_record(self, job: Job, store: str) -> Job:
        # With --pid, since around a command a pause would bring back the probes on libcuda.
        command: Command = [self.context.gpufl, "record", "-o", self.context.store(store)]
        if store == "no-ebpf":
            command = [*NO_CAPABILITIES, *command]
        record = self.context.start(store, [*command, "--pid", str(job.pid)])
        record.wait_for_message("recording process")
        return record

    def _unbroken(self, job: Job, seconds: float) -> tuple[list[Span], list[Span]]:
        """The job must be running, and is left stopped. Returns its steps and its sessions."""
        start = time.time_ns()
        spans = sessions.watch(job, seconds)
        return stats.inside(ask(job, "stop")["steps"], (start, time.time_ns())), spans

    def _exact(self, job: Job, when: str, workload: str) -> Profile:
        self._run(job, workload)
        record = self._start_record(job, f"{when}-{workload}")
        job.keep_running(1)
        steps, _ = self._unbroken(job, EXACT_SECONDS)
        return accuracy.read(self.context, self._finish(record), steps)

    def _steady(self, job: Job, workload: str) -> tuple[Recording, list[Span]]:
        """What an agent with its default budget stores of a run, and the run's steps."""
        seconds = self.options.agent_seconds[workload]
        self._run(job, workload)
        opened = sessions.opened(job)
        agent = self.context.start_agent(job, name=f"steady-{workload}", budget=None)
        job.wait_until(lambda: sessions.opened(job) > opened, timeout=20)
        cpu = usage.cpu_seconds(agent.pid)
        steps, spans = self._unbroken(job, seconds)
        share = (usage.cpu_seconds(agent.pid) - cpu) / seconds
        memory = round(usage.memory_bytes(agent.pid) / 1e6)
        self.usage.append(
            {"agent beside": workload, "of a core": f"{share:.1%}", "memory, MB": memory}
        )
        print(f"{len(spans)} windows in {seconds:.0f} s of {workload}", flush=True)
        self._note(summary.WINDOWS, workload, windows.ratios(steps, spans), stats.mean_ns(steps))
        return self._finish(agent), steps

    def _record(self, tool: str) -> None:
        job = self.jobs["record"]
        record = self._start_record(job, tool)
        switch = partial(self.context.set_tracing, job)
        for workload in self.workloads:
            self._run(job, workload)
            switch(True)
            time.sleep(WARM_UP_SECONDS)
            switch(False)
            self._alternate(job, tool, workload, switch, self.options.pairs[workload])
        self._read(record, tool)
        switch(True)

    def _finish(self, gpufl: Job) -> Recording:
        gpufl.terminate()
        store = gpufl.name
        recording = self.context.finish(gpufl, store).recording
        size = round(usage.bytes_per_kernel(recording), 1)
        row = {"store": store, "bytes a kernel": size, "losses": recording.losses()}
        # An idle shim is called for each of these too.
        self.usage.append({**row, "NVTX events": len(recording.rows("ranges"))})
        return recording

    def _read(self, record: Job, tool: str) -> None:
        kernels = self._finish(record).table("kernels", ["start", "duration_ns"])
        for workload in self.workloads if kernels else []:
            for steps in filter(None, self._steps[tool, workload]):
                self._seen[tool, workload].add(kernels, steps)

    def _read_peer(self, name: str) -> None:
        try:
            self.jobs[name].finish(timeout=30)
        finally:
            work = sorted(self._peers[name].work())
            for workload in self.workloads:
                for steps in self._steps[name, workload]:
                    self._seen[name, workload].add_work(work, steps)

    def _take_turns(self, tool: str, jobs: Sequence[tuple[Job, Job]], divisor: int = 1) -> None:
        for workload in self.workloads:
            wanted = max(3, self.options.pairs[workload] // divisor)
            pairs = turns.run(jobs, workload, math.ceil(wanted / len(jobs)))
            self._steps[tool, workload] += [steps for pair in pairs for steps in pair.tool]
            plain = [steps for pair in pairs for steps in pair.plain]
            self._note(tool, workload, turns.ratios(pairs), turns.step_ns(plain))

    def _twins(self) -> list[tuple[Job, Job]]:
        numbers = range(self.options.processes)
        return [(self.jobs[f"none{number}"], self.jobs[f"shim{number}"]) for number in numbers]

    def _idle_shim(self) -> None:
        shims = [shim for _, shim in self._twins()]

        def cpu_seconds() -> float:
            return sum(usage.thread_seconds(job.pid, "gpufl-shim") for job in shims)

        start, cpu = time.monotonic(), cpu_seconds()
        self._take_turns("shim", self._twins())
        share = (cpu_seconds() - cpu) / (time.monotonic() - start) / len(shims)
        self.usage.append({"thread": "the idle shim's", "of a core": f"{share:.3%}"})

    @contextmanager
    def _agent_on_twins(self, name: str, budget: str) -> Iterator[list[Job]]:
        """Yields the jobs that have a shim, once each has run every workload under the agent."""
        shims = [shim for _, shim in self._twins()]
        others = [word for job in shims[1:] for word in ("--pid", str(job.pid))]
        agent = self.context.start_agent(shims[0], *others, name=name, budget=budget)
        try:
            for job in shims:
                sessions.wait(job, until_open=True)
                for workload in self.workloads:
                    turns.take(job, workload)
            yield shims
        finally:
            agent.terminate()
            agent.finish()
        if not Recording(self.context.store(name)).table("kernels", ["start"]):
            raise JobError(f"{name} traced nothing")

    def _take_turns_at_rest(self, state: str) -> None:
        # A session goes on while its job is silent, or within its budget.
        end = time.monotonic() + 4 * LEASE_SECONDS
        while busy := [shim for _, shim in self._twins() if sessions.is_open(shim)]:
            if time.monotonic() > end:
                raise JobError(f"{busy[0].name} is still in CUPTI {state}")
            turns.take(busy[0], self.workloads[0])
        opened = [sessions.opened(shim) for _, shim in self._twins()]
        self._take_turns(state, self._twins())
        if opened != [sessions.opened(shim) for _, shim in self._twins()]:
            raise JobError(f"a session opened {state}, so that figure is not of a shim at rest")

    def _paused_and_left(self) -> None:
        with self._agent_on_twins("visit", "off") as shims:
            for job in shims:
                self.context.set_tracing(job, False)
            self._take_turns_at_rest(summary.PAUSED)
            for job in shims:
                self.context.set_tracing(job, True)
                sessions.wait(job, until_open=True)
        self._take_turns_at_rest(summary.LEFT)

    def _between_windows(self) -> None:
        with self._agent_on_twins("rare", RARE_WINDOWS):
            self._take_turns_at_rest(summary.BETWEEN)

    def _peer(self, name: str) -> None:
        self._take_turns(name, [(self.jobs["none0"], self.jobs[name])], divisor=3)

    def whole_costs(self) -> list[Facts]:
        floors = {its: seen for (tool, its), seen in self._seen.items() if tool == "floor"}
        launches = {its: seen.kernels / seen.steps for its, seen in floors.items() if seen.steps}
        return summary.table(self._costs, launches, self.accuracy)

    def shares(self) -> Iterator[Facts]:
        """Each tool's kernels and GPU time in a step, against those of CUPTI's floor."""
        for (tool, workload), seen in self._seen.items():
            floor = self._seen.get(("floor", workload))
            if not (floor and floor.kernels and seen.ns and seen.steps):
                continue
            yield {
                "tool": tool,
                "workload": workload,
                "kernels a step": round(seen.kernels / seen.steps, 1),
                "launches": f"{seen.kernels / seen.steps / (floor.kernels / floor.steps):.2%}",
                "GPU time": f"{seen.ns / seen.steps / (floor.ns / floor.steps):.2%}",
            }
