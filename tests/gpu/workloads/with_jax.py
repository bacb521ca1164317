"""Calls a function that JAX compiles to one kernel."""

import os

# JAX would otherwise take most of the GPU's memory from the checks that run beside it.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_PLATFORMS"] = "cuda"

import jax
import numpy
from facts import tell, time_range

STEPS = 100


@jax.jit
def add_one(x):
    return x + 1


def launch_many(x):
    for _ in range(STEPS):
        x = add_one(x)
    return x.block_until_ready()


def warm_values():
    values = jax.device_put(numpy.zeros(1 << 20, dtype=numpy.float32))
    add_one(values).block_until_ready()
    return values


if __name__ == "__main__":
    values = warm_values()
    with time_range(jax.effects_barrier) as steady:
        values = launch_many(values)
    tell(steps=STEPS, steady=steady, correct=bool((numpy.asarray(values) == STEPS).all()))
