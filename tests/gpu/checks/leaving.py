"""Sessions that end at awkward moments, and what a graph keeps from one session to the next."""

import time

from harness import expectations, loops, sessions
from harness.context import Context, python
from harness.job import Job
from harness.recording import Profile
from harness.registry import check

NODES, REPLAYS = 20, 100
COUNTED = {"replay": NODES * REPLAYS, "launch": NODES, "release": NODES, "profile": NODES}
ANSWER_SECONDS = 5
START_SECONDS = 0.5
"""For a session that has opened to begin tracing."""


class Program:
    """on_request.c under an agent, with a session open."""

    def __init__(self, context: Context, budget: str = "off") -> None:
        self.context, self.wrong, self.slowest = context, 0, 0.0
        command = [loops.build(context, "on_request.c", "on_request")]
        environment = {**sessions.DEBUG, **loops.crash_report(context)}
        self.job = context.start_with_shim("job", command, environment)
        # The simulated driver runs no kernel.
        self._counts = not self.job.next_facts()["simulated"]
        self._agent = context.start_agent(self.job, budget=budget)
        self._pauses = 0
        self.await_tracing()

    def await_tracing(self) -> None:
        sessions.wait(self.job, until_open=True)
        self.job.keep_running(START_SECONDS)

    def ask(self, *requests: str) -> None:
        for request in requests:
            start = time.monotonic()
            counted = self.job.ask(request, ANSWER_SECONDS)["counted"]
            self.slowest = max(self.slowest, time.monotonic() - start)
            self.wrong += self._counts and counted != COUNTED.get(request, 0)

    def repeat(self, request: str, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.ask(request)

    def start_pause(self) -> Job:
        """The command ends only once the session has."""
        self._pauses += 1
        command = [str(self.context.gpufl), "pause", "--pid", str(self.job.pid)]
        return self.context.start(f"pause{self._pauses}", command)

    def finish_pause(self, pause: Job) -> None:
        pause.finish()
        sessions.wait(self.job, until_open=False)

    def pause_after_launches(self) -> None:
        """A thread that last woke to replay would have to be held, and this one is idle."""
        self.job.keep_running(START_SECONDS / 10)
        self.ask("launch")
        self.finish_pause(self.start_pause())

    def resume(self) -> None:
        self.context.set_tracing(self.job, True)
        self.await_tracing()

    def finish(self, since_ns: int = 0) -> Profile:
        """Returns the kernels from that time on."""
        result = self.context.result
        self.job.finish()
        result.equal("wrong results", self.wrong, 0)
        result.note("the slowest answer", f"{self.slowest:.2f} s")
        self._agent.terminate()
        recording = self.context.finish(self._agent, "agent").recording
        result.note("coverage", recording.states())
        result.equal("losses", recording.losses(), {})
        return recording.kernels({"start_ns": since_ns, "end_ns": time.time_ns()})


def expect_capture_sites(context: Context, kernels: Profile) -> None:
    replayed = kernels.under("replay")
    first, second = (replayed.under("[graph]", it).count for it in ("begin_capture", "end_capture"))
    ok = first > 0 and first == second == replayed.count / 2
    figure = f"{first} and {second} of {replayed.count}"
    context.result.expect("replayed kernels under their two capture sites", ok, figure)
    expectations.rooted(context.result, replayed)


@check("gcc")
def graph_across_pauses(context: Context) -> None:
    """A graph replays rightly in and after pauses, and its kernels keep their capture sites."""
    program = Program(context)
    program.ask("begin", "end")
    for _ in range(3):
        program.ask("replay")
        program.finish_pause(program.start_pause())
        program.ask("replay")
        program.resume()
    since_ns = time.time_ns() - int(START_SECONDS / 2 * 1e9)
    program.ask("replay")
    kernels = program.finish(since_ns)
    context.result.equal("kernels after the last pause", kernels.count, COUNTED["replay"])
    expect_capture_sites(context, kernels)


@check("gcc")
def graph_after_cupti_stayed(context: Context) -> None:
    """An uploaded graph keeps CUPTI, and survives the finalizing that follows a traced replay."""
    program, rounds = Program(context), 5
    program.ask("begin", "end")
    for _ in range(rounds):
        for requests in (["replay", "upload"], ["replay"]):
            program.ask(*requests)
            program.pause_after_launches()
            program.ask("replay")
            program.resume()
    context.result.equal("sessions ended", sessions.ended(program.job), 2 * rounds)
    context.result.equal("CUPTI stayed", program.job.errors().count(sessions.STAYS), rounds)
    program.finish()


@check("gcc")
def graph_beside_finalizing_profiler(context: Context) -> None:
    """An uploaded graph survives a profiler that finalizes CUPTI, and is traced again after it."""
    program = Program(context)
    program.ask("begin", "end", "replay", "upload")
    for _ in range(2):
        program.ask("profile", "replay")
        program.await_tracing()
    since_ns = time.time_ns() - int(START_SECONDS / 2 * 1e9)
    program.ask("replay")
    kernels = program.finish(since_ns)
    context.result.equal("kernels after the profiler", kernels.count, COUNTED["replay"])


def start_graphed(context: Context, way: str) -> tuple[Job, Job]:
    """Gives a job that has made its graphs in an open session, and its agent."""
    job = context.start_with_shim(way, python("graphed.py", way), sessions.DEBUG)
    job.next_facts()
    agent = context.start_agent(job, budget="off", name=f"{way}-agent")
    job.keep_running(START_SECONDS)
    job.ask()
    return job, agent


@check("torch", timeout=120)
def graphs_of_one_session(context: Context) -> None:
    """PyTorch's graphs that were made and replayed in one session still replay after it."""
    for way in ("callables", "whole_step", "pieces"):
        with context.part(way):
            job, agent = start_graphed(context, way)
            for on in (False, True, False, True):
                job.ask()
                job.keep_running(START_SECONDS / 10)
                job.ask("eager")
                context.set_tracing(job, on)
                sessions.wait(job, until_open=on)
            job.ask()
            job.finish()
            agent.terminate()
            context.result.equal(f"{way}: sessions ended", sessions.ended(job), 2)
            context.result.equal(f"{way}: CUPTI stayed", job.errors().count(sessions.STAYS), 0)


@check("torch", timeout=120)
def graph_after_own_profiler(context: Context) -> None:
    """A graph that torch.profiler traced still replays after a session that did not meet it."""
    job, agent = start_graphed(context, "pieces")
    job.ask("profile")
    sessions.wait(job, until_open=True)
    job.keep_running(START_SECONDS)
    job.ask("eager")
    context.set_tracing(job, False)
    sessions.wait(job, until_open=False)
    context.result.equal("replays after the pause", job.ask()["steps"], 3)
    job.finish()
    agent.terminate()


@check("gcc")
def graph_in_windows(context: Context) -> None:
    """A graph that was captured under exact tracing keeps its capture sites in later windows."""
    program = Program(context, "5%")
    program.ask("begin", "end")
    while not sessions.ended(program.job):
        program.ask("replay")
    since_ns = time.time_ns()
    while sessions.ended(program.job) < 4:
        program.ask("replay")
    expect_capture_sites(context, program.finish(since_ns))


@check("gcc")
def pause_in_capture(context: Context) -> None:
    """A pause waits for an open capture, and the graph is whole."""
    program = Program(context)
    program.ask("begin")
    pause = program.start_pause()
    program.job.keep_running(2)
    context.result.equal("sessions that ended in the capture", sessions.ended(program.job), 0)
    program.ask("end")
    program.finish_pause(pause)
    program.ask("replay")
    program.resume()
    program.ask("replay")
    expect_capture_sites(context, program.finish())


@check("gcc", alone=True, timeout=30)
def pause_beside_spin(context: Context) -> None:
    """A pause does not stop a host that a traced kernel is waiting for."""
    program = Program(context)
    program.ask("spin")
    pause_and_release(program)


@check("gcc", alone=True, timeout=30)
def pause_beside_earlier_spin(context: Context) -> None:
    """The same for a kernel that began before the session, and so has no record."""
    program = Program(context)
    program.finish_pause(program.start_pause())
    program.ask("spin")
    program.resume()
    pause_and_release(program)


def pause_and_release(program: Program) -> None:
    pause = program.start_pause()
    program.repeat("launch", 2)
    program.context.result.note(
        "the session was open at the release", sessions.is_open(program.job)
    )
    program.ask("release")
    program.finish_pause(pause)
    program.ask("launch")
    program.finish()
