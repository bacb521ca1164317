"""Calls the autograd engine of the library in the argument from two lines, 3 kernels to 1.

With `serve` after that, it does so for each line of input.
"""

import ctypes
import shutil
import sys
import tempfile
import time

import driver
import probed

EXECUTE = (
    "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EE"
    "bbbS7_"
)

torch = ctypes.CDLL(sys.argv[1])


def is_hooked():
    """Without eBPF, the first of the engine's virtual functions is replaced."""
    table = (ctypes.c_void_p * 3).in_dll(torch, "_ZTVN5torch8autograd6EngineE")
    return table[2] != ctypes.cast(torch[EXECUTE], ctypes.c_void_p).value


def wait_for_breakpoint(library):
    for _ in range(1000):
        if ctypes.string_at(library[EXECUTE], 4).startswith(probed.BREAKPOINT) or is_hooked():
            return
        time.sleep(0.01)


def wait_for_probe():
    """Stands for the seconds that the real library takes to import."""
    wait_for_breakpoint(torch)
    # With single links, the breakpoint comes before its program. gpufl attaches to one file at a
    # time, so it has finished with the library once it has come to a copy.
    with tempfile.TemporaryDirectory() as folder:
        wait_for_breakpoint(ctypes.CDLL(shutil.copy(sys.argv[1], folder)))


def train_critic():
    torch.run_backward(3)  # line: critic


def train_actor():
    torch.run_backward(1)  # line: actor


def train():
    for _ in range(50):
        driver.launch("forward")
        train_critic()
        train_actor()


driver.launch("warm_up")
wait_for_probe()
if sys.argv[2:] == ["serve"]:
    print("ready", flush=True)
    for _ in sys.stdin:
        train()
        print("ok", flush=True)
else:
    train()
driver.finish()
