"""Starts JAX's profiler twice in the middle of a job."""

import tempfile
from pathlib import Path

import numpy
from facts import tell
from guest import ROUNDS, take_turns
from with_jax import STEPS, jax, launch_many, warm_values


def work():
    global values
    values = launch_many(values)


def count_under_profiler():
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            work()
        [file] = Path(folder).rglob("*.xplane.pb")
        trace = jax.profiler.ProfileData.from_file(str(file))
    return sum(
        not event.name.startswith(("Memcpy", "Memset"))
        for plane in trace.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    )


values = warm_values()
facts = take_turns(work, jax.effects_barrier, count_under_profiler)
tell(**facts, launches=STEPS, correct=bool((numpy.asarray(values) == ROUNDS * STEPS).all()))
