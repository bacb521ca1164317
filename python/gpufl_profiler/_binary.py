"""Runs the package's own copy of gpufl."""

import subprocess
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

BINARY = Path(__file__).absolute().parent / "bin" / "gpufl"
"""The path of the gpufl binary that this package runs."""


class GpuflError(Exception):
    """gpufl could not record or read. The message gives the cause, and often the fix."""


def run(*arguments: str | Path) -> bytes:
    """Returns gpufl's output. What it says besides becomes a warning, or the error's message."""
    try:
        done = subprocess.run([BINARY, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise cannot_start(error) from error
    said = done.stderr.decode(errors="replace")
    if done.returncode != 0:
        raise failure(done.returncode, said)
    if said:
        warnings.warn(said.strip(), RuntimeWarning, stacklevel=2)
    return done.stdout


def cannot_start(error: OSError) -> GpuflError:
    return GpuflError(f"cannot run {BINARY}: {error.strerror}")


def failure(status: int, said: str) -> GpuflError:
    lines = [line.removeprefix("gpufl: ") for line in said.strip().splitlines()]
    if status < 0:
        lines.append(f"gpufl was killed by signal {-status}")
    return GpuflError("\n".join(lines) or f"gpufl exited with status {status}")


def flags(options: Mapping[str, object]) -> list[str]:
    """Spells keyword arguments as flags. A list or a mapping repeats its flag."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is None or value is False:
            continue
        if value is True:
            words.append(flag)
        elif isinstance(value, Mapping):
            words += [f"{flag}={key}={item}" for key, item in value.items()]
        elif isinstance(value, Iterable) and not isinstance(value, str):
            words += [f"{flag}={item}" for item in value]
        else:
            words.append(f"{flag}={value}")
    return words
