"""The agent, coming and going under jobs that are already running."""

from harness import expectations, sessions
from harness.context import Context, Run, python
from harness.job import Job
from harness.registry import check

RESTARTS = 20


def attach_for_burst(context: Context, job: Job) -> tuple[Run, int]:
    """Attaches to a running job for a while, and has it launch a known number of kernels."""
    job.next_facts()
    agent = context.start_agent(job, "--duration=8s")
    agent.keep_running(2)
    launches: int = job.ask()["burst"]
    context.result.equal("the agent saw the end of the burst", agent.running, True)
    run = context.finish(agent, "agent")
    # The job must also outlive the agent.
    job.ask()
    context.result.equal("distinct results of the job", len(job.finish()["results"]), 1)
    context.result.equal("losses", run.recording.losses(), {})
    context.result.note("gpufl's peak memory", f"{run.peak_bytes / 1e6:.0f} MB")
    return run, launches


@check("torch")
def attach_without_shim(context: Context) -> None:
    """A running job with no shim gives its launches and waits, under its Python lines."""
    result = context.result
    run, burst = attach_for_burst(context, context.start("job", python("service.py", "train")))
    recording = run.recording
    launches = recording.profile("untimed_launches", "name")
    result.equal("launches in the burst", launches.under("burst").count, burst)
    result.note("  their names", launches.under("burst").counts_by(lambda group: group.name))
    named = launches.where(lambda group: group.name is not None)
    result.note("launches with a name", f"{named.count} of {launches.count}")
    grids = [row["grid_x"] for row in recording.rows("untimed_launches", ["grid_x"])]
    result.share("launches with dimensions", sum(map(bool, grids)), len(grids), 1)
    expectations.rooted(result, launches, "launches")
    expectations.under_script(result, launches, "service.py", "launches")
    waits = recording.profile("syncs", "api", "duration_ns")
    result.equal("waits in the burst", waits.under("burst").count, 1)
    result.equal("timed kernels", recording.kernels().count, 0)
    result.expect("coverage", "no_shim" in recording.states(), recording.states())
    samples = recording.rows("cpu_samples", ["stack_id"])
    in_script = sum(
        any(frame.is_in("service.py") for frame in recording.stacks[sample["stack_id"]])
        for sample in samples
    )
    result.expect("CPU samples under the script", in_script > 0, f"{in_script} of {len(samples)}")


@check("torch")
def attach_late(context: Context) -> None:
    """A job that was started after `gpufl env` gives timed kernels to an agent that comes later."""
    result = context.result
    job = context.start_with_shim("job", python("service.py", "train"))
    run, burst = attach_for_burst(context, job)
    recording = run.recording
    kernels = recording.kernels().under("burst")
    result.equal("kernels in the burst", kernels.count, burst)
    result.expect("  their ns", kernels.total > 0, kernels.total)
    untimed = recording.profile("untimed_launches", "api").under("burst")
    result.equal("  counted again as untimed", untimed.count, 0)
    expectations.rooted(result, recording.gpu_time())
    expectations.under_script(result, recording.gpu_time(), "service.py")
    result.expect("coverage", "traced" in recording.states(), recording.states())


@check()
def attach_in_nvml_init(context: Context) -> None:
    """An agent comes while a job is in nvmlInit. Its other threads can still call cuInit."""
    answers = []
    for number in range(4):
        job = context.start_with_shim(f"job{number}", python("own_nvml.py"), sessions.DEBUG)
        job.next_facts()
        agent = context.start_agent(job, name=f"agent{number}")
        sessions.wait(job, until_open=True)
        answers.append(job.finish()["answered"])
        agent.terminate()
        agent.finish()
    context.result.equal("cuInit returned", answers, [True] * 4)


@check("torch", timeout=110)
def restarts(context: Context) -> None:
    """Twenty agents time out, stop or die under graph replay, and the job's results hold."""
    result = context.result
    job = context.start_with_shim("job", python("service.py", "replay"))
    expected = context.start("plain", python("service.py", "replay")).finish()["results"]
    job.next_facts()
    killed = 0
    for number in range(1, RESTARTS + 1):
        ending = ("time out", "kill", "time out", "stop")[number % 4]
        options = ["--duration=1500ms"] if ending == "time out" else []
        agent = context.start_agent(job, *options, name=f"agent{number}", store="agent")
        if ending == "kill":
            agent.keep_running(1)
            agent.kill()
            killed += 1
            continue
        if ending == "stop":
            agent.keep_running(1.5)
            agent.terminate()
        agent.finish()
        # Let the shim notice that nobody listens, so that the next agent starts it again.
        job.keep_running(0.2)
    facts = job.finish()
    result.note("replays", facts["rounds"])
    result.expect("the plain job's results", len(expected) == 1, expected)
    result.equal("the job's results", facts["results"], expected)

    recording = context.finish(agent, "agent").recording
    kernels = recording.rows("kernels", ["recording_id", "graph_id"])
    seen = len({row["recording_id"] for row in kernels if row["graph_id"]})
    figure = f"{seen} of {RESTARTS}, of which {killed} were killed"
    result.expect("agents that stored replays", seen >= RESTARTS - killed, figure)
    result.note("losses", recording.losses())
