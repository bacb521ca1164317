"""Asks NVML for GPM's counters with no gpufl in between, and tells what each call answered."""

import ctypes
import os

from facts import tell

nvml = ctypes.CDLL("libnvidia-ml.so.1")
nvml.nvmlErrorString.restype = ctypes.c_char_p
answers = {}


def call(name, *arguments):
    function = getattr(nvml, name, None)
    answers[name] = nvml.nvmlErrorString(function(*arguments)).decode() if function else "missing"


device, sample = ctypes.c_void_p(), ctypes.c_void_p()
support, mig = (ctypes.c_uint * 2)(1, 0), [ctypes.c_uint(), ctypes.c_uint()]
call("nvmlInit_v2")
call("nvmlDeviceGetHandleByIndex_v2", 0, ctypes.byref(device))
call("nvmlDeviceGetMigMode", device, *map(ctypes.byref, mig))
call("nvmlGpmQueryDeviceSupport", device, support)
call("nvmlGpmSampleAlloc", ctypes.byref(sample))
call("nvmlGpmSampleGet", device, sample)
tell(**answers, supported=support[1], mig_mode=mig[0].value, uid=os.geteuid())
