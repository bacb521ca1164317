"""Trains a few layers with JAX, in one compiled step.

With `serve`, it starts at a line of input, and goes on until its input closes.
"""

import os
import select
import sys

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
from facts import tell, time_range


def layer(x, weights):
    x = x @ weights
    return jax.nn.gelu(x)


def loss(parameters, x):
    for weights in parameters:
        x = layer(x, weights)
    return jnp.square(x).mean()


@jax.jit
def step(parameters, x):
    gradients = jax.grad(loss)(parameters, x)
    return [old - 0.01 * gradient for old, gradient in zip(parameters, gradients, strict=True)]


serves = "serve" in sys.argv
if serves:
    tell(ready=True)
    input()
batch = jnp.ones((4096, 2048), jnp.bfloat16)
parameters = step([jnp.eye(2048, dtype=jnp.bfloat16)] * 4, batch)
with time_range(lambda: jax.block_until_ready(parameters)) as steady:
    for _ in range(50):
        parameters = step(parameters, batch)
tell(steady=steady)
while serves and not select.select([sys.stdin], [], [], 0)[0]:
    parameters = step(parameters, batch)
