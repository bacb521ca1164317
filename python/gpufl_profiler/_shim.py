"""gpufl's library in this process. It is loaded at most once, and never unloaded."""

import atexit
import contextlib
import ctypes
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable

from . import _binary
from ._binary import GpuflError

_FILE_NAME = "libgpufl_cupti_shim.so"
_CUDA_VARIABLE = "CUDA_INJECTION64_PATH"
_NVTX_VARIABLE = "NVTX_INJECTION64_PATH"
_CHANNEL_VARIABLE = "GPUFL_CHANNEL"

# Until the shim is loaded this is `bool`, which is a quick way to say False.
_is_heard: Callable[[], bool] = bool
push: Callable[[bytes], None]
pop: Callable[[], None]
await_end: Callable[[], None]
_invite: Callable[[bytes], bytes | None]
_path: str | None = None


def is_heard() -> bool:
    """Whether a range would be recorded now."""
    # torch.compile cannot trace a call to the shim, so recording would change its graphs. This
    # comes first, or else loading the shim would make it compile again.
    compiler = sys.modules.get("torch.compiler")
    if compiler is not None and getattr(compiler, "is_dynamo_compiling", bool)():
        return False
    return _is_heard()


def prepare() -> None:
    """Loads the shim, and has CUDA and NVTX start it too, if they have not started yet."""
    other = os.environ.get(_CUDA_VARIABLE)
    if other and not _inherited():
        raise GpuflError(
            f"{_CUDA_VARIABLE} loads another profiler, {other}, and CUPTI serves only one. "
            "Run the program without it"
        )
    path = _path or _load(_inherited() or _install())
    os.environ[_CUDA_VARIABLE] = path
    if not os.environ.get(_NVTX_VARIABLE):
        os.environ[_NVTX_VARIABLE] = path


def invite(channel: bytes) -> None:
    """Starts the shim for the recorder that has named this channel, and so will new children."""
    if refusal := _invite(channel):
        raise GpuflError(refusal.decode(errors="replace"))
    os.environ[_CHANNEL_VARIABLE] = os.fsdecode(channel)


def withdraw() -> None:
    os.environ.pop(_CHANNEL_VARIABLE, None)


def _inherited() -> str | None:
    """The shim that `gpufl record` or `gpufl env` has given this process."""
    path = os.environ.get(_CUDA_VARIABLE, "")
    return path if os.path.basename(path) == _FILE_NAME else None


def _install() -> str:
    try:
        exports = _binary.run("env")
    except GpuflError:
        if os.environ.get("GPUFL_SHIM_DIR"):
            raise
        # A container's user often has no home folder to write to.
        folder = tempfile.mkdtemp(prefix="gpufl-shim-")
        atexit.register(_remove, folder, os.getpid())
        exports = _binary.run("env", "--shim-dir", folder)
    words = (word.partition("=") for word in shlex.split(os.fsdecode(exports)))
    return next(value for name, _, value in words if name == _CUDA_VARIABLE)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _load(path: str) -> str:
    global _is_heard, push, pop, await_end, _invite, _path
    try:
        # Short calls keep the GIL, which is cheaper, and gives no other thread a turn.
        quick, slow = ctypes.PyDLL(path), ctypes.CDLL(path)
        heard, invite = quick.gpufl_is_heard, slow.gpufl_invite
        range_push, range_pop = quick.gpufl_range_push, quick.gpufl_range_pop
        end = slow.gpufl_await_end
    except (OSError, AttributeError) as error:
        raise GpuflError(
            f"cannot use the shim: {error}. If {_CUDA_VARIABLE} names a missing or older one, "
            "start the program without that variable and LD_PRELOAD"
        ) from error
    heard.restype, invite.restype = ctypes.c_bool, ctypes.c_char_p
    range_push.restype = range_pop.restype = end.restype = None
    push, pop, await_end, _invite, _path = range_push, range_pop, end, invite, path
    _is_heard = heard
    return path


# Scopes must reach `gpufl record` and the agent too. A broken shim is no reason to fail an import.
if _given := _inherited():
    with contextlib.suppress(GpuflError):
        _load(_given)
