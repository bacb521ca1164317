"""The `gpufl record` process that records this one. The two take turns to send a line."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import _binary, _shim

# How long gpufl gets to remove its temporary files after an interruption.
_STOP_SECONDS = 3


class Recorder:
    def __init__(self, folder: Path, flags: Sequence[str]) -> None:
        # To gpufl, a percent sign starts a placeholder.
        output = str(folder).replace("%", "%%")
        # Nobody reads this while the block runs, so a pipe could fill up.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [
                    _binary.BINARY,
                    "record",
                    "--invited",
                    f"--pid={os.getpid()}",
                    "-o",
                    output,
                    *flags,
                ],
                # A forked child must find nothing in a buffer that it could send.
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                # Ctrl-C and a notebook's interrupt go to the whole process group.
                start_new_session=True,
            )
        except OSError as error:
            self._log.close()
            raise _binary.cannot_start(error) from error

    def start(self) -> None:
        """Returns once the next launch will be recorded."""
        _shim.invite(self._receive())
        self._send()
        self._receive()

    def finish(self) -> str:
        """Waits for the GPU and for the files, and returns gpufl's summary."""
        # Closing the pipe would not do, since a child that C code has forked may hold it open.
        self._send()
        if self._process.wait() != 0:
            raise self._failure()
        return self._said()

    def stop(self) -> None:
        """Ends gpufl soon, if it still runs. What it has stored stays readable."""
        assert self._process.stdin
        try:
            self._process.stdin.close()
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        for file in (self._process.stdin, self._process.stdout, self._log):
            assert file
            file.close()

    def _send(self) -> None:
        assert self._process.stdin
        # The check spares a program that does not ignore SIGPIPE.
        if self._process.poll() is None:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(b"\n")

    def _receive(self) -> bytes:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            raise self._failure()
        return line.removesuffix(b"\n")

    def _failure(self) -> _binary.GpuflError:
        return _binary.failure(self._process.wait(), self._said())

    def _said(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")
