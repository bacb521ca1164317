"""`with profile()`, in programs on the simulated driver."""

import os
import select
import signal
from pathlib import Path

import pytest
from jobs import TOOLS, Jobs, line

from gpufl_profiler import Recording

CHILDREN = "open(f'/proc/self/task/{os.getpid()}/children').read().split()"


def test_each_block_has_only_its_own_launches_after_cuda_has_started(either: Jobs) -> None:
    _, summaries = either.run(f"""
        import driver
        for turn in range(3):
            driver.launch("outside")
            with profile(f"run{{turn}}") as run:
                for _ in range(100 + turn):
                    driver.launch("many")
                driver.launch("last")
            assert len(run.table("kernels")) == 101 + turn
            assert {CHILDREN} == []
    """)
    for turn in range(3):
        launches = either.launches(f"run{turn}", "source_line")
        assert launches == {("many", 7): 100 + turn, ("last", 8): 1}
        assert Recording(either.folder / f"run{turn}").report()["losses"] == {}
        assert f"run{turn}" in summaries


def test_cuda_may_start_in_a_block_or_between_two(either: Jobs) -> None:
    either.run("""
        with profile("idle") as run:
            pass
        assert len(run.table("kernels")) == 0 and repr(run)
        if os.fork() == 0:
            with profile("inside"):
                import driver
                driver.launch("first")
            sys.exit()
        assert os.wait()[1] == 0
        import driver
        with profile("after"):
            driver.launch("later")
    """)
    assert either.launches("inside", "source_line") == {("first", 8): 1}
    assert either.launches("after", "source_line") == {("later", 13): 1}


def test_a_block_that_replays_a_graph_leaves_no_cupti_behind(jobs: Jobs) -> None:
    jobs.environment["CUDA_SIM_LOG"] = str(jobs.folder / "calls")
    jobs.run("""
        from ctypes import byref, c_void_p
        import driver
        cuda, (stream, graph, executable) = driver.cuda, (c_void_p() for _ in range(3))
        assert cuda.cuStreamCreate(byref(stream), 1) == 0
        assert cuda.cuStreamBeginCapture_v2(stream, 1) == 0
        assert cuda.cuLaunchKernel(*driver._arguments("node")[:-3], stream, None, None) == 0
        assert cuda.cuStreamEndCapture(stream, byref(graph)) == 0
        assert cuda.cuGraphInstantiateWithFlags(byref(executable), graph, 0) == 0
        with profile("run"):
            assert cuda.cuGraphLaunch(executable, stream) == 0
    """)
    assert jobs.launches("run") == {"node": 1}
    assert "cuptiFinalize" in (jobs.folder / "calls").read_text()


def test_the_end_of_a_block_waits_for_queued_work(either: Jobs) -> None:
    either.run("""
        import ctypes, driver
        nanoseconds = ctypes.c_uint64(1_500_000_000)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(nanoseconds))
        with profile("run"):
            driver.cuda.cuLaunchKernel(*driver._arguments("long")[:-2], parameters, None)
    """)
    assert either.launches("run", "duration_ns") == {("long", 1_500_000_000): 1}


def test_a_recording_can_be_read_while_it_is_written(jobs: Jobs) -> None:
    jobs.run("""
        import driver
        with profile() as run:
            driver.launch("early")
            while not len(kernels := run.table("kernels")):
                pass
            assert list(run.path.glob("kernels/*/*.arrows"))
            assert kernels["source_line"].to_pylist() == [4]
    """)


def test_an_exception_leaves_a_recording_and_goes_on(jobs: Jobs) -> None:
    code = """
        import driver
        with profile("run"):
            driver.launch("before")
            raise KeyError("mine")
    """
    _, errors = jobs.run(code, status=1)
    assert errors.endswith("KeyError: 'mine'\n")
    assert jobs.launches("run") == {"before": 1}


def test_ctrl_c_leaves_a_recording_and_goes_on(either: Jobs) -> None:
    # Python handles a signal that comes just before a blocking call only once that call returns.
    code = """
        import driver, time
        with profile("run"):
            driver.launch("before")
            print("launched")
            while True:
                time.sleep(0.01)
    """
    job = either.start(either.script(code))
    line(job)
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait() == -signal.SIGINT
    assert either.launches("run") == {"before": 1}
    assert Recording(either.folder / "run").report()["notes"] == []


@pytest.mark.parametrize("step", ["_receive", "_send"])
def test_ctrl_c_while_gpufl_starts_or_finishes_leaves_nothing_behind(jobs: Jobs, step: str) -> None:
    jobs.run(f"""
        import driver
        from unittest import mock
        from gpufl_profiler._recorder import Recorder
        interrupt = mock.patch.object(Recorder, "{step}", side_effect=KeyboardInterrupt)
        if "{step}" == "_receive":
            interrupt.start()
        try:
            with profile("cut"):
                interrupt.start()
            sys.exit("the interrupt was lost")
        except KeyboardInterrupt:
            interrupt.stop()
        assert {CHILDREN} == []
        with profile("again"):
            driver.launch("again")
    """)
    assert jobs.launches("again") == {"again": 1}
    assert {file.name for file in jobs.folder.iterdir()} <= {"job.py", "shim", "cut", "again"}


def test_forked_children_neither_stop_nor_hold_up_the_recording(either: Jobs) -> None:
    _, errors = either.run("""
        import driver, multiprocessing
        with profile("run"):
            driver.launch("before")
            if os.fork() == 0:
                sys.exit()
            assert os.wait()[1] == 0
            workers = multiprocessing.get_context("fork").Pool(2)
            driver.launch("after")
        assert workers.map(abs, [-1, -2]) == [1, 2]
        workers.terminate()
    """)
    assert either.launches("run") == {"before": 1, "after": 1}
    assert errors.count("recording without eBPF") == (either.user.pw_uid != 0)


def test_a_child_that_starts_in_the_block_is_recorded_whole(either: Jobs) -> None:
    either.run("""
        import subprocess
        code = "import driver; [driver.launch('child') for _ in range(100)]"
        with profile("run"):
            subprocess.run([sys.executable, "-c", code], check=True)
        assert "GPUFL_CHANNEL" not in os.environ
    """)
    assert either.launches("run") == {"child": 100}


def test_a_child_that_started_earlier_is_recorded_or_else_named(either: Jobs) -> None:
    out, errors = either.run("""
        import subprocess
        # The child gives its thread the name of one that the real driver starts.
        code = '''if True:
            import driver, pathlib, sys
            pathlib.Path("/proc/self/comm").write_text("cuda-EvtHandlr")
            print(flush=True)
            for line in sys.stdin:
                [driver.launch(line.strip()) for _ in range(100)]
                driver.finish()
        '''
        def start():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            child = subprocess.Popen([sys.executable, "-c", code], text=True, bufsize=1, **pipes)
            child.stdout.readline()
            return child
        def ask(child, kernel):
            print(kernel, file=child.stdin)
            child.stdout.readline()
        bare = start()
        with profile("first", quiet=True):
            pass
        engine = start()
        for name in ["second", "third"]:
            ask(engine, "outside")
            with profile(name):
                ask(engine, name)
        print(bare.pid)
    """)
    assert [either.launches(it) for it in ("second", "third")] == [{"second": 100}, {"third": 100}]
    assert errors.count("with no shim") == errors.count(f"process {int(out)} started CUDA") == 2


def test_an_earlier_child_that_is_out_of_reach_is_named(jobs: Jobs) -> None:
    out, errors = jobs.run("""
        import subprocess
        # PR_SET_DUMPABLE keeps the same user out, as Yama does.
        code = '''if True:
            import ctypes, driver, pathlib, sys
            pathlib.Path("/proc/self/comm").write_text("cuda-EvtHandlr")
            assert ctypes.CDLL(None).prctl(4, 0, 0, 0, 0) == 0
            print(flush=True)
            sys.stdin.read()
        '''
        with profile("first", quiet=True):
            pass
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child = subprocess.Popen([sys.executable, "-c", code], **pipes)
        child.stdout.readline()
        with profile("second"):
            pass
        print(child.pid)
    """)
    assert errors.count(f"cannot reach the shim of process {int(out)} ") == 1


def test_gpufl_ends_when_the_program_is_killed_beside_a_forked_child(either: Jobs) -> None:
    code = f"""
        import driver
        with profile("run"):
            driver.launch("before")
            driver.cuda.cuCtxSynchronize()
            recorder, = {CHILDREN}
            if os.fork():
                print(recorder)
            sys.stdin.read()
    """
    job = either.start(either.script(code))
    with open(os.pidfd_open(int(line(job)))) as recorder:
        job.kill()
        select.select([recorder], [], [])
    assert either.launches("run") == {"before": 1}


def test_a_killed_recorder_is_an_error_that_hides_no_other(jobs: Jobs) -> None:
    out, errors = jobs.run(f"""
        import driver
        for mine in [None, KeyError("mine")]:
            try:
                with profile():
                    os.kill(int({CHILDREN}[0]), 9)
                    driver.launch("unheard")
                    if mine:
                        raise mine
            except Exception as error:
                print(type(error).__name__, str(error).splitlines()[-1])
        with profile("again"):
            driver.launch("again")
    """)
    assert out == "GpuflError gpufl was killed by signal 9\nKeyError 'mine'\n"
    assert "killed by signal 9" in errors
    assert jobs.launches("again") == {"again": 1}


def test_folders_are_new_and_are_kept(jobs: Jobs) -> None:
    out, errors = jobs.run("""
        import driver
        for path in [None, None, "100%h"]:
            with profile(path, quiet=True) as run:
                os.chdir("/")
                driver.launch("kept")
            os.chdir(os.environ["HOME"])
            print(run.path)
        try:
            with profile("100%h"):
                sys.exit("the block ran")
        except GpuflError as error:
            assert "100%h" in str(error), error
    """)
    folders = [Path(folder) for folder in out.split()]
    assert len(set(folders)) == 3 and errors == ""
    assert [folder.parent for folder in folders] == [jobs.folder] * 3
    assert [jobs.launches(folder) for folder in folders] == [{"kept": 1}] * 3


def test_options_reach_gpufl(root: Jobs) -> None:
    root.run("""
        import driver
        off = dict(shapes=False, allocations=False, cpu_frequency=0)
        with profile("run", labels={"trial": 7}, memory=True, all_processes=True, **off):
            driver.launch("labelled")
    """)
    report = Recording(root.folder / "run").report()
    assert report["processes"][0]["labels"]["trial"] == "7"
    settings = {"allocations": "false", "cpu_frequency": "0", "memory": "true"}
    assert report["recordings"][0]["settings"] == settings


def test_a_block_can_sample_inside_kernels(either: Jobs) -> None:
    either.run("""
        import driver
        with profile("run", pc_sampling=True, kernel="hot") as run:
            while not len(run.table("pc_samples")):
                driver.launch("hot"), driver.launch("cold")
                driver.cuda.cuCtxSynchronize()
    """)
    assert set(Recording(either.folder / "run").table("pc_samples")["kernel"].to_pylist()) == {
        "hot"
    }


def test_a_block_inside_another_is_refused(jobs: Jobs) -> None:
    out, _ = jobs.run("""
        import driver
        with profile("outer"):
            try:
                with profile("inner"):
                    sys.exit("the block ran")
            except GpuflError as error:
                print(error)
            driver.launch("after")
    """)
    assert "already recording" in out
    assert jobs.launches("outer") == {"after": 1}


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CUDA_INJECTION64_PATH", "/opt/other/libtool.so", "another profiler"),
        ("CUDA_INJECTION64_PATH", "/absent/libgpufl_cupti_shim.so", "cannot use the shim"),
        ("GPUFL_SHIM_DIR", "/proc/absent", "cannot put the shim in /proc/absent"),
        ("GPUFL_OPT_OUT", "1", "GPUFL_OPT_OUT"),
    ],
)
def test_a_refusal_says_why(jobs: Jobs, variable: str, value: str, message: str) -> None:
    jobs.environment[variable] = value
    out, _ = jobs.run(f"""
        with scope("harmless"):
            pass
        try:
            with profile():
                sys.exit("the block ran")
        except GpuflError as error:
            print(error)
        assert {CHILDREN} == []
    """)
    assert message in out


def test_a_user_with_no_home_can_record(jobs: Jobs) -> None:
    del jobs.environment["GPUFL_SHIM_DIR"]
    jobs.environment["HOME"] = "/nonexistent"
    jobs.run("""
        import driver
        with profile("run"):
            driver.launch("homeless")
    """)
    assert jobs.launches("run") == {"homeless": 1}
    assert sorted(file.name for file in jobs.folder.iterdir()) == ["job.py", "run"]


def test_a_block_under_gpufl_record_shares_its_shim(root: Jobs) -> None:
    whole = root.record("""
        import driver
        driver.launch("before")
        with profile("part"):
            driver.launch("inside")
        driver.launch("after")
        assert len({row.split()[-1] for row in open("/proc/self/maps") if "cupti_shim" in row}) == 1
    """)
    assert whole == {("before", None): 1, ("inside", None): 1, ("after", None): 1}
    assert root.launches("part") == {"inside": 1}


def test_without_root_a_block_under_gpufl_record_is_refused(jobs: Jobs) -> None:
    whole = jobs.record("""
        import driver
        try:
            with profile():
                sys.exit("the block ran")
        except GpuflError as error:
            assert "being recorded already" in str(error), error
        driver.launch("after")
    """)
    assert whole == {("after", None): 1}


def test_an_option_that_needs_root_is_refused_with_gpufls_message(jobs: Jobs) -> None:
    _, errors = jobs.run("\nwith profile(memory=True): sys.exit()", status=1)
    assert "GpuflError: --memory needs eBPF" in errors


@pytest.mark.parametrize("version", ["3.14t", "3.15"])
def test_the_newest_pythons_record_too(root: Jobs, version: str) -> None:
    root.python = TOOLS / "python" / version / "bin/python"
    root.run("""
        import driver
        with profile("run"), scope("step"):
            driver.launch("new")
    """)
    assert root.launches("run", "range_path", "source_line") == {("new", "step", 4): 1}
