"""Stops in many kinds of frame, each time after writing what Python itself sees."""

import contextlib
import ctypes
import sys
import threading
from pathlib import Path

library = ctypes.CDLL(sys.argv[1])


def own_frames():
    frame = sys._getframe(1)
    while frame:
        code = frame.f_code
        name = getattr(code, "co_qualname", code.co_name)
        yield f"{name} ({code.co_filename}:{frame.f_lineno})"
        frame = frame.f_back


def stop():
    # One line, so that the line that is written is the line that stops.
    Path(sys.argv[2]).write_bytes("\n".join(own_frames()).encode()), library.snapshot()


class Modèle:
    def 前向(self):
        stop()


def generator():
    yield stop()


async def coroutine():
    stop()


def called_back():
    stop()


def calls_native():
    library.call_back(ctypes.CFUNCTYPE(None)(called_back))


calls_native()
Modèle().前向()
list(generator())
with contextlib.suppress(StopIteration):
    coroutine().send(None)
thread = threading.Thread(target=stop)
thread.start()
thread.join()
