"""PyTorch: eager training, CUDA graphs and torch.compile."""

from harness import expectations
from harness.context import WORKLOADS, Context, Run, python
from harness.expectations import TIME_TOLERANCE
from harness.recording import Group, Profile
from harness.registry import check
from harness.result import Result


def record_against_pytorch(context: Context, script: str) -> Run:
    """Records a script, and compares that with a plain run and one under torch.profiler."""
    counting = context.start("torch-profiler", python(script, "--count"))
    plain = context.start("plain", python(script)).finish()
    counted = counting.finish()["kernels"]
    run = context.record(python(script))

    result, kernels = context.result, run.recording.kernels()
    result.equal("the program's result", run.facts["result"], plain["result"])
    result.equal("kernels, against torch.profiler", kernels.count, sum(counted.values()))
    # The two demanglers spell names differently, so only the counts can be compared.
    ours = sorted(kernels.counts_by(lambda group: group.name).values())
    same = ours == sorted(counted.values())
    result.expect("counts by kernel, likewise", same, f"{len(ours)} and {len(counted)} kernels")
    expectations.complete(result, run)
    expectations.under_script(result, run.recording.gpu_time(), script)
    return run


def without_seeding(run: Run, window: str) -> Profile:
    """A window's kernels, but for the fills by which PyTorch may seed a graph before a replay."""
    kernels = run.recording.kernels(run.facts[window])
    return kernels.where(lambda group: "FillFunctor" not in (group.name or ""))


def expect_backward_under_its_line(result: Result, work: Profile, script: str) -> None:
    lines = [line.strip() for line in (WORKLOADS / script).read_text().splitlines()]
    number = 1 + lines.index("loss.backward()")

    def placed(group: Group) -> bool:
        marker = [frame.function for frame in group.frames].index("[backward]")
        return any(frame.is_in(script) and frame.line == number for frame in group.frames[:marker])

    # The autograd engine's own frames say which work is backward, whatever gpufl made of it.
    backward = work.where(
        lambda group: any("autograd::Engine::thread_main" in f.function for f in group.frames)
    )
    result.note("GPU time on the autograd thread", f"{backward.total / max(work.total, 1):.1%}")
    expectations.share(
        result,
        f"  of that, under {script}:{number} and [backward]",
        backward,
        lambda group: group.calls("[backward]") and placed(group),
        0.99,
    )


@check("torch", alone=True, timeout=70)
def training(context: Context) -> None:
    """Eager training is counted exactly, timed right, and stands under the script's lines."""
    result = context.result
    run = record_against_pytorch(context, "train.py")
    result.note("ms a launch-bound step, recorded", f"{run.facts['small_step_ms']:.2f}")
    window = run.facts["gpu_bound"]
    measured = run.recording.gpu_time(window).total
    result.near("GPU ns, against events", measured, window["event_ns"], TIME_TOLERANCE)
    work = run.recording.gpu_time()
    expect_backward_under_its_line(result, work, "train.py")
    forward = work.where(lambda group: any(frame.is_in("model.py") for frame in group.frames))
    result.share("GPU time under a line of the model", forward.total, work.total, 0.1)


@check("torch")
def graph_replay(context: Context) -> None:
    """A model's replayed kernels stand under the replay, then the lines that captured them."""
    run = record_against_pytorch(context, "replay.py")
    replayed, replays = without_seeding(run, "replaying"), run.facts["replays"]
    uneven = replayed.where(lambda group: group.count % replays != 0)
    context.result.note("kernels a replay", replayed.count / replays)
    context.result.equal("stacks that some replays lack", len(uneven.groups), 0)

    def placed(group: Group) -> bool:
        return group.calls("replay_many", "[graph]", "capture") and any(
            frame.is_in("model.py") and frame.function.endswith("forward") for frame in group.frames
        )

    expectations.share(context.result, "under replay, [graph] and capture", replayed, placed, 1)


@check("torch", alone=True, timeout=40)
def three_to_one(context: Context) -> None:
    """Two call sites that share a kernel 3 to 1 come out so, eagerly and in a graph."""
    result, run = context.result, context.record(python("shares.py"))
    rounds = run.facts["rounds"]
    for mode, path in [("eager", ["main"]), ("graph", ["main", "[graph]"])]:
        window = run.facts[mode]
        kernels = without_seeding(run, mode)
        three, one = (kernels.under(*path, site) for site in ("three_parts", "one_part"))
        counts = (kernels.count, three.count, one.count)
        result.equal(f"{mode}: kernels, and by site", counts, (4 * rounds, 3 * rounds, rounds))
        result.near("  ratio of times", three.total / max(one.total, 1), 3, TIME_TOLERANCE)
        result.near("  ns, against events", kernels.total, window["event_ns"], TIME_TOLERANCE)
    expectations.complete(result, run)


@check("torch", "triton", timeout=100)
def torch_compile(context: Context) -> None:
    """Kernels that torch.compile generates stand under the script's lines."""
    # A compiler process for every core would starve the checks that run beside this one.
    program = ["env", "TORCHINDUCTOR_COMPILE_THREADS=2", *python("compiled.py")]
    result, run = context.result, context.record(program)
    result.equal("the program's result is right", run.facts["correct"], True)
    steady = run.recording.gpu_time(run.facts["steady"])
    generated = steady.named("triton_").count / run.facts["steps"]
    result.expect("generated kernels a step", generated > 0 and generated.is_integer(), generated)
    expectations.under_script(result, run.recording.gpu_time(), "compiled.py")
    expect_backward_under_its_line(result, steady, "compiled.py")
    expectations.complete(result, run)


@check("torch")
def nvtx(context: Context) -> None:
    """Kernels carry their NVTX ranges, and --capture-range records only inside one."""
    result, run = context.result, context.record(python("annotated.py"))
    steps = run.facts["steps"]

    def by_range(run: Run) -> dict[str | None, int]:
        return run.recording.kernels().under("launch").counts_by(lambda group: group.range_path)

    step, forward = "epoch > step", "epoch > step > forward"
    expected = {None: 7, step: steps, forward: 3 * steps, f"{step} > update": 2 * steps}
    result.equal("kernels by range", by_range(run), expected)
    ranges = [(row["name"], row["kind"]) for row in run.recording.rows("ranges")]
    for name, kind, count in [
        ("epoch", "start_end", 1),
        ("step", "push_pop", steps),
        ("forward", "push_pop", steps),
        ("checkpoint", "mark", steps),
    ]:
        result.equal(f"{kind} rows called {name}", ranges.count((name, kind)), count)
    expectations.complete(result, run)

    narrow = context.record(python("annotated.py"), "--capture-range=forward", name="narrow")
    result.equal("with --capture-range", by_range(narrow), {forward: 3 * steps})
    result.equal("  kernels in all", narrow.recording.kernels().count, 3 * steps)


@check("torch")
def pool_worker(context: Context) -> None:
    """A worker that is killed keeps all that it waited for, with its lines and started ranges."""
    result, run = context.result, context.record(python("pool.py"))
    paths = [row["range_path"] for row in run.recording.rows("kernels", ["range_path"])]
    result.equal("kernels in the range", paths.count("step"), run.facts["launches"])
    expectations.under_script(result, run.recording.kernels(), "pool.py")
    expectations.complete(result, run)


@check("torch", alone=True, timeout=120)
def killed_while_busy(context: Context) -> None:
    """A killed job loses at most its last 50 ms, however far ahead of the GPU it launches."""
    for how in ("launch_bound", "far_ahead", "steps", "replays"):
        run = context.record(python("killed.py", how, "1.0", "1.06", "1.12", "1.18"), name=how)
        ends: dict[int, int] = {}
        for row in run.recording.rows("kernels", ["pid", "start", "duration_ns"]):
            ends[row["pid"]] = max(ends.get(row["pid"], 0), row["start"] + row["duration_ns"])
        lost_ms = [round((ns - ends.get(int(pid), 0)) / 1e6) for pid, ns in run.facts.items()]
        context.result.expect(f"{how}: lost, ms", max(lost_ms) <= 50, lost_ms)
