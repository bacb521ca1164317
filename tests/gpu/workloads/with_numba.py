"""Launches a Numba kernel."""

import numpy
from facts import tell
from numba import cuda

LAUNCHES = 100

# numba-cuda still refers to this alias, which NumPy has removed.
vars(numpy).setdefault("row_stack", lambda arrays: numpy.vstack(arrays))


@cuda.jit
def add_one(x):
    x[cuda.grid(1)] += 1


def launch_many(x):
    for _ in range(LAUNCHES):
        add_one[x.size // 256, 256](x)


values = cuda.to_device(numpy.zeros(1 << 20, dtype=numpy.float32))
launch_many(values)
tell(launches=LAUNCHES, correct=bool((values.copy_to_host() == LAUNCHES).all()))
