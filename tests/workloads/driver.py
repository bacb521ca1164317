"""The CUDA driver through ctypes, and Python's own account of where each launch came from."""

import ctypes
import json
import sys
import threading
import traceback

cuda = ctypes.CDLL("libcuda.so.1")
# Calls through this one keep the GIL. Calls through the other release it.
cuda_holding_gil = ctypes.PyDLL("libcuda.so.1")
expected = {}
_counting = threading.Lock()

_context, _module = ctypes.c_void_p(), ctypes.c_void_p()
assert cuda.cuInit(0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(_context), 0) == 0
assert cuda.cuCtxSetCurrent(_context) == 0
assert cuda.cuModuleLoadData(ctypes.byref(_module), b"") == 0


def _arguments(kernel):
    """Notes the caller's stack, and gives the arguments for a launch of `kernel`."""
    frames = [
        f"{getattr(frame.f_code, 'co_qualname', frame.f_code.co_name)} "
        f"({frame.f_code.co_filename}:{line})"
        for frame, line in traceback.walk_stack(sys._getframe(1))
    ]
    key = ";".join([*reversed(frames), kernel])
    with _counting:
        expected[key] = expected.get(key, 0) + 1
    function = ctypes.c_void_p()
    assert cuda.cuCtxSetCurrent(_context) == 0
    assert cuda.cuModuleGetFunction(ctypes.byref(function), _module, kernel.encode()) == 0
    return function, 1, 1, 1, 32, 1, 1, 0, None, None, None


def launch(kernel, library=cuda):
    assert library.cuLaunchKernel(*_arguments(kernel)) == 0


def finish():
    """Waits for the GPU, and prints how many launches each stack made."""
    assert cuda.cuCtxSynchronize() == 0
    print(json.dumps(expected), flush=True)
