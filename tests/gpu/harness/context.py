"""What a check is given: ways to start programs, record them, and note what it finds."""

import os
import shlex
import shutil
import subprocess
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.job import Command, Facts, Job, JobError
from harness.recording import Recording
from harness.result import Result

WORKLOADS = Path(__file__).resolve().parent.parent / "workloads"
NO_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
"""Runs the rest of a command as root in name only, so that gpufl has no eBPF."""


def find_nvcc() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which(f"{toolkit}/bin/nvcc")


def python(script: str, *arguments: str) -> Command:
    """The command that runs a Python workload."""
    return [sys.executable, WORKLOADS / script, *arguments]


@dataclass(frozen=True)
class Run:
    """A run of gpufl that has ended."""

    facts: Facts
    recording: Recording
    peak_bytes: int


class Context:
    """Every `name` below is that of the log files, and must be unique within the check."""

    def __init__(self, result: Result, gpufl: Path, folder: Path, deadline: float) -> None:
        self.result = result
        self.gpufl = gpufl
        self.folder = folder
        self._deadline = deadline
        self._jobs: list[Job] = []

    def start(self, name: str, command: Command, environment: Mapping[str, str] = {}) -> Job:
        job = Job(command, self.folder / name, self._deadline, environment)
        self._jobs.append(job)
        return job

    def start_with_shim(
        self, name: str, command: Command, environment: Mapping[str, str] = {}
    ) -> Job:
        """Starts a program as a user would after `eval "$(gpufl env)"`."""
        env = shlex.join([str(self.gpufl), "env", "--shim-dir", str(self.folder / "shim")])
        script = f'exports=$({env}) && eval "$exports" && exec "$@"'
        return self.start(name, ["sh", "-c", script, "sh", *command], environment)

    def output(self, name: str, command: Command) -> str:
        job = self.start(name, command)
        job.finish()
        return job.output()

    def compile(self, source: str, *extra: str) -> Command:
        """Builds a CUDA C++ workload the hard way for a profiler, and returns its command."""
        program = self.folder / Path(source).stem
        flags = ["-O2", "-g", "-arch=native", "-cudart=static", "-Xcompiler=-fomit-frame-pointer"]
        flags += extra
        self.output("nvcc", [find_nvcc() or "nvcc", *flags, WORKLOADS / source, "-o", program])
        return [program]

    def store(self, name: str) -> Path:
        """Where to put a recording, so that it is kept with the results."""
        return self.folder / f"{name}.recording"

    def record(self, command: Command, *options: str, name: str = "record") -> Run:
        record: Command = [self.gpufl, "record", "-o", self.store(name), *options, "--", *command]
        return self.finish(self.start(name, record), name)

    def start_agent(
        self,
        job: Job,
        *options: str,
        name: str = "agent",
        store: str = "",
        budget: str | None = "off",
    ) -> Job:
        """Starts an agent for one process, and waits until it is attached.

        Checks count exactly, unless they give a budget. None is the agent's default.
        """
        agent: Command = [self.gpufl, "agent", "--store", self.store(store or name)]
        scope: Command = ["--pid", str(job.pid), "--shim-dir", self.folder / "shim"]
        environment = {"GPUFL_MAX_OVERHEAD": budget} if budget else {}
        started = self.start(name, [*agent, *scope, *options], environment)
        started.wait_for_message("profiling into")
        return started

    def set_tracing(self, job: Job, on: bool, pid: int | None = None) -> None:
        """Resumes or pauses the shim of a job, or of one of its processes."""
        command = [str(self.gpufl), "resume" if on else "pause", "--pid", str(pid or job.pid)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
        if done.returncode != 0:
            # A job that has crashed takes a moment to end, and then says more.
            job.keep_running(3)
            raise JobError(done.stderr)

    def finish(self, gpufl: Job, store: str) -> Run:
        """Waits for a run of gpufl, and opens what it recorded."""
        facts = gpufl.finish()
        recording = Recording(self.store(store))
        if not recording.folder.is_dir():
            raise JobError(f"{gpufl.name} left no recording")
        (self.folder / f"{store}.txt").write_text(recording.describe())
        return Run(facts, recording, gpufl.peak_bytes)

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """An error in it is a failure, and the check goes on."""
        try:
            yield
        except JobError as error:
            self.result.expect(f"{name} finished", False, str(error))
        except Exception:
            self.result.expect(f"{name} finished", False, traceback.format_exc(limit=-3))

    def kill_jobs(self) -> None:
        for job in self._jobs:
            job.kill()
