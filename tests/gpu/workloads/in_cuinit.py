"""A thread runs `cuInit` while the main thread ends.

`outlived`: the main thread has ended before. The other blocks SIGTERM, and makes one copy.
`exits MS`: the main thread exits the process that long after the other has started.
"""

import ctypes
import signal
import sys
import threading
import time
from pathlib import Path

from facts import tell

cuda, libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)


def copy_alone():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    while ") Z " not in Path("/proc/self/stat").read_text():
        time.sleep(0.001)
    context, on_gpu, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(4096)
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(on_gpu), size) == 0
    assert cuda.cuMemcpyHtoD_v2(on_gpu, bytes(size.value), size) == 0
    assert cuda.cuCtxSynchronize() == 0
    tell(bytes=size.value)
    # The driver's own threads would keep the process alive.
    libc.exit(0)


if sys.argv[1] == "outlived":
    threading.Thread(target=copy_alone).start()
    libc.pthread_exit(None)
else:
    threading.Thread(target=cuda.cuInit, args=[0], daemon=True).start()
    time.sleep(int(sys.argv[2]) / 1000)
