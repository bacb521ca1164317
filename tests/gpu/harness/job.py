"""A program that a check started: its logs, its facts, its memory and its deadline."""

import contextlib
import json
import math
import os
import re
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Command = Sequence[str | Path]
Facts = dict[str, Any]

_POLL_SECONDS = 0.02
_started: list["Job"] = []


class JobError(Exception):
    """A program failed or ran out of time, so its check cannot go on."""


class Job:
    """Starts `command`, with its output in `log`.out and `log`.err."""

    def __init__(
        self, command: Command, log: Path, deadline: float, environment: Mapping[str, str]
    ) -> None:
        self.name = log.name
        self.peak_bytes = 0
        """The most that the program itself has had resident, without its children."""
        self._stdout, self._stderr = log.with_suffix(".out"), log.with_suffix(".err")
        self._deadline = deadline
        self._facts_read = 0
        log.with_suffix(".cmd").write_text(shlex.join(map(str, command)) + "\n")
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                cwd=log.parent,
                env={**os.environ, **environment},
                start_new_session=True,
            )
        self.pid = self._process.pid
        _started.append(self)
        threading.Thread(target=self._watch_memory, daemon=True).start()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def output(self) -> str:
        return self._stdout.read_text(errors="replace")

    def errors(self) -> str:
        return self._stderr.read_text(errors="replace")

    def finish(self, timeout: float = math.inf) -> Facts:
        """Closes the program's input and waits for it to succeed. Returns its last facts."""
        assert self._process.stdin
        self._process.stdin.close()
        self.wait_until(lambda: not self.running, timeout)
        if self._process.returncode != 0:
            raise self._error(f"exited with status {self._process.returncode}")
        facts = self._facts()
        return facts[-1] if facts else {}

    def next_facts(self, timeout: float = math.inf) -> Facts:
        """Waits for the next line of JSON from a program that goes on running."""
        self.wait_until(lambda: not self.running or len(self._facts()) > self._facts_read, timeout)
        facts = self._facts()[self._facts_read :]
        if not facts:
            self.must_be_running()
        self._facts_read += 1
        return facts[0]

    def wait_for_message(self, text: str) -> None:
        """Waits until the program has written `text` to its standard error."""

        def said() -> bool:
            return text in self.errors()

        self.wait_until(lambda: not self.running or said())
        if not said():
            self.must_be_running()

    def send(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())

    def ask(self, line: str = "", timeout: float = math.inf) -> Facts:
        """Sends the program a line, and waits for its answer."""
        self.send(line)
        return self.next_facts(timeout)

    def keep_running(self, seconds: float) -> None:
        """Waits for some time, in which the program must not end."""
        end = time.monotonic() + seconds
        self.wait_until(lambda: not self.running or time.monotonic() >= end)
        self.must_be_running()

    def must_be_running(self) -> None:
        if not self.running:
            raise self._error(f"ended early, with status {self._process.returncode}")

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """Ends the program and its descendants."""
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)

    def _facts(self) -> list[Facts]:
        return [json.loads(line) for line in re.findall(r'^\{".*\}(?=\n)', self.output(), re.M)]

    def wait_until(self, done: Callable[[], bool], timeout: float = math.inf) -> None:
        deadline = min(self._deadline, time.monotonic() + timeout)
        while not done():
            if time.monotonic() > deadline:
                self.kill()
                raise self._error("ran out of time")
            time.sleep(_POLL_SECONDS)

    def _error(self, what: str) -> JobError:
        tail = self.errors().splitlines()[-16:]
        return JobError("\n".join([f"{self.name} {what}", *(line[:200] for line in tail)]))

    def _watch_memory(self) -> None:
        # wait4 would report the largest of the whole family, and gpufl's child is the workload.
        with contextlib.suppress(OSError):
            while self.running:
                status = Path(f"/proc/{self.pid}/status").read_text()
                if peak := re.search(r"^VmHWM:\s*(\d+)", status, re.M):
                    self.peak_bytes = int(peak[1]) * 1024
                time.sleep(_POLL_SECONDS)


def kill_all() -> None:
    for job in _started:
        job.kill()
