"""Opens and closes NVML until its input closes, and then calls cuInit on another thread."""

import ctypes
import os
import select
import sys
import threading

from facts import tell

cuda, nvml = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvidia-ml.so.1")
assert cuda.cuInit(0) == 0
tell(ready=True)
while not select.select([sys.stdin], [], [], 0.005)[0]:
    assert nvml.nvmlInit_v2() == 0
    assert nvml.nvmlShutdown() == 0
other = threading.Thread(target=cuda.cuInit, args=[0])
other.start()
other.join(3)
tell(answered=not other.is_alive())
os._exit(0)
