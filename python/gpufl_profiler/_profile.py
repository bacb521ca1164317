"""Records a block of code."""

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from . import _binary, _shim
from ._binary import GpuflError
from ._recorder import Recorder
from ._recording import Recording

_busy = threading.Lock()
_numbers = itertools.count(1)


@contextlib.contextmanager
def profile(
    path: str | os.PathLike[str] | None = None,
    *,
    memory: bool = False,
    shapes: bool = True,
    allocations: bool = True,
    cpu_frequency: int | None = None,
    all_processes: bool = False,
    pc_sampling: bool = False,
    kernel: str | None = None,
    labels: Mapping[str, object] | None = None,
    quiet: bool = False,
) -> Iterator[Recording]:
    """Records what all threads of this process do in the block, and gives the recording.

    `path` must be a new folder, and by default is one in the current folder. It is never deleted.
    `quiet` leaves out the summary on stderr. The other options are flags of `gpufl record`.
    """
    recording = Recording(_new_name() if path is None else path)
    options = {
        "memory": memory,
        "no_shapes": not shapes,
        "no_allocations": not allocations,
        "cpu_frequency": cpu_frequency,
        "all_processes": all_processes,
        "pc_sampling": pc_sampling,
        "kernel": kernel,
        "label": labels,
    }
    busy = _busy
    if not busy.acquire(blocking=False):
        raise GpuflError("profile() is already recording this process. Use scope() for its parts")
    try:
        with _recorded(recording.path, _binary.flags(options), quiet):
            yield recording
    finally:
        busy.release()


@contextlib.contextmanager
def _recorded(folder: Path, flags: Sequence[str], quiet: bool) -> Iterator[None]:
    _shim.prepare()
    owner, recorder = os.getpid(), Recorder(folder, flags)

    def finish() -> None:
        # A forked child may leave the block too, and the recording is not its to end.
        if os.getpid() == owner:
            _shim.await_end()
            summary = recorder.finish()
            if not quiet:
                print(summary, end="", file=sys.stderr)

    try:
        recorder.start()
        try:
            yield
        except BaseException:
            # The block's own exception matters more than one of ours.
            try:
                finish()
            except GpuflError as error:
                print(f"gpufl: {error}", file=sys.stderr)
            raise
        finish()
    finally:
        _shim.withdraw()
        if os.getpid() == owner:
            recorder.stop()
        recorder.close()


def _new_name() -> str:
    now = time.strftime("%Y%m%d-%H%M%S")
    return f"gpufl-{now}-{os.uname().nodename}-{os.getpid()}-{next(_numbers)}"


def _free_child() -> None:
    global _busy
    _busy = threading.Lock()


os.register_at_fork(after_in_child=_free_child)
