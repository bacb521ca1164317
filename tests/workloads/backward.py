"""Calls the autograd engine of the library in the argument from two lines, 3 kernels to 1."""

import ctypes
import sys
import time

import driver

EXECUTE = (
    "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EE"
    "bbbS7_"
)
BREAKPOINT = b"\xcc"

torch = ctypes.CDLL(sys.argv[1])


def wait_for_probe():
    """Stands for the seconds that the real library takes to import."""
    for _ in range(1000):
        if ctypes.string_at(torch[EXECUTE], 1) == BREAKPOINT:
            return
        time.sleep(0.01)


def train_critic():
    torch.run_backward(3)  # line: critic


def train_actor():
    torch.run_backward(1)  # line: actor


driver.launch("warm_up")
wait_for_probe()
for _ in range(50):
    driver.launch("forward")
    train_critic()
    train_actor()
driver.finish()
