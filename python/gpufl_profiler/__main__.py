"""`python -m gpufl_profiler` is the `gpufl` command, for where PATH has another one or none."""

import os
import signal
import sys
from pathlib import Path

from ._binary import BINARY

# Python ignores these signals and may set LC_CTYPE, and a recorded command would inherit both.
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
entries = (entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
os.execve(BINARY, ["gpufl", *sys.argv[1:]], {name: value for name, _, value in entries if name})
