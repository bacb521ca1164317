"""Launches a CuPy kernel."""

import cupy
from facts import tell

LAUNCHES = 100

add_one = cupy.RawKernel(
    'extern "C" __global__ void add_one(float *x) { x[blockIdx.x * 256 + threadIdx.x] += 1; }',
    "add_one",
)


def launch_many(x):
    for _ in range(LAUNCHES):
        add_one((x.size // 256,), (256,), (x,))


values = cupy.zeros(1 << 20, dtype=cupy.float32)
launch_many(values)
tell(launches=LAUNCHES, correct=bool((values.get() == LAUNCHES).all()))
