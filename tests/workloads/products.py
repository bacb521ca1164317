"""Multiplies matrices with real PyTorch, on the CPU. Run it with blas_split.c preloaded."""

import ctypes
import sys
from pathlib import Path

import torch
from probed import is_probed, wait_for_probe
from torch.nn import functional

MM = "_ZN2at4_ops2mm4callERKNS_6TensorES4_"
LAST_PROBED = (
    "_ZN2at4_ops20convolution_backward4callERKNS_6TensorES4_S4_N3c1016OptionalArrayRefINS5_6SymIntEE"
    "ENS5_8ArrayRefIS7_EESA_SA_bSA_S7_St5arrayIbLm3EE"
)

libtorch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
cuda = ctypes.CDLL("libcuda.so.1")
ones = torch.ones


def operators():
    torch.mm(ones(20, 30), ones(30, 40))  # line: mm
    torch.mm(ones(21, 30), ones(30, 40), out=ones(21, 40))
    functional.linear(ones(2, 11, 30), ones(40, 30), ones(40))
    torch.addmm(ones(40), ones(23, 30), ones(30, 40), out=ones(23, 40))
    ones(24, 40).addmm_(ones(24, 30), ones(30, 40))
    torch.bmm(ones(1, 25, 30), ones(1, 30, 40))
    torch._addmm_activation(ones(40), ones(27, 30), ones(30, 40))
    (ones(28, 30, requires_grad=True) @ ones(30, 40)).sum().backward()


def convolutions():
    image, weight = ones(3, 4, 17, 12, requires_grad=True), ones(6, 4, 3, 5, requires_grad=True)
    functional.conv2d(image, weight, stride=(2, 1), padding=1).sum().backward()
    functional.conv2d(ones(1, 4, 9, 9), weight, dilation=2).sum().backward()
    functional.conv_transpose2d(ones(2, 6, 5, 5), weight, stride=2)


def varying():
    """One stack with a shape that keeps changing, long enough for the shim to learn it."""
    right = ones(8, 8)
    lefts = [ones(rows, 8) for rows in range(2, 9)]
    for _ in range(int(sys.argv[2])):
        for left in lefts:
            torch.mm(left, right)
        assert cuda.cuCtxSynchronize() == 0


def graph():
    begin, end = ctypes.CDLL(None).begin_capture, ctypes.CDLL(None).replay_capture
    begin()
    for rows in (20, 50):
        torch.mm(ones(rows, 30), ones(30, 40))  # line: captured
    end(3)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(2, 5, bias=False)
        self.down = torch.nn.Linear(5, 3, bias=False)

    def forward(self, x):
        hidden = self.up(x)  # line: up
        return self.down(hidden)  # line: down


def modules():
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    wait_for_probe(c10, "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")
    model = Net()
    for step in range(int(sys.argv[2])):
        if step == 1:
            ctypes.CDLL(None).allocate_outputs(ctypes.c_void_p(c10._handle))
        model(ones(4, 2)).sum().backward()
        assert cuda.cuCtxSynchronize() == 0


def report_probe():
    for _ in sys.stdin:
        print("probed" if is_probed(libtorch, MM) else "not probed", flush=True)
    sys.exit()


bystander = report_probe

torch.set_num_threads(1)
torch.backends.mkldnn.enabled = False
torch.backends.nnpack.set_flags(False)
if sys.argv[1] != "bystander":
    wait_for_probe(libtorch, LAST_PROBED)
print("ready", flush=True)
globals()[sys.argv[1]]()
assert cuda.cuCtxSynchronize() == 0
