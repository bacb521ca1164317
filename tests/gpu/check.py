#!/usr/bin/env python3
"""Checks gpufl against real programs on a real GPU.

Run it as root, with a Python that has pyarrow and the frameworks to be checked. Every file in
checks/ is loaded, and every function there that is marked with @check is run.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import artifacts, registry, runner


def parse_arguments(checks: dict[str, registry.Check]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="checks:\n" + "\n".join(f"  {c.name:23} {c.summary}" for c in checks.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--only", metavar="NAME,...", help="run only these checks or topics")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=600,
        metavar="SECONDS",
        help="fail whatever has not finished by then (default: %(default)s)",
    )
    arguments = parse_with_common_options(parser)
    try:
        arguments.checks = registry.select(checks, arguments.only)
    except LookupError as error:
        parser.error(str(error))
    return arguments


def parse_with_common_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--gpufl", required=True, metavar="PATH", help="the binary to check")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep results and logs in DIR")
    arguments = parser.parse_args()
    gpufl = shutil.which(arguments.gpufl)
    if not gpufl:
        parser.error(f"{arguments.gpufl} is not a program; build it with `cargo build --release`")
    arguments.gpufl = Path(gpufl).resolve()
    if os.geteuid() != 0:
        parser.error(f"eBPF needs root: run `sudo {sys.executable} {' '.join(sys.argv)}`")
    if arguments.out:
        try:
            arguments.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot create {arguments.out}: {error.strerror}")
    return arguments


def describe_machine() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        gpus = "; ".join(subprocess.check_output(query, text=True, timeout=20).splitlines())
    except (OSError, subprocess.SubprocessError) as error:
        gpus = f"unknown ({error})"
    return f"GPU and driver: {gpus}. Linux {os.uname().release}, {os.cpu_count()} cores"


def run(checks: list[registry.Check], gpufl: Path, out: Path | None, time_limit: float) -> int:
    """Returns the exit status."""
    # Under sudo, gpufl would run the workloads as the user who cannot write to our folders.
    for name in ("SUDO_UID", "SUDO_GID", "SUDO_USER"):
        os.environ.pop(name, None)
    machine = describe_machine()
    print(machine, flush=True)
    with tempfile.TemporaryDirectory(prefix="gpufl-check-") as folder:
        work = Path(folder)
        results = runner.run_all(checks, gpufl, work, time_limit)
        if out:
            artifacts.save(results, machine, work, out)
    print(runner.closing_lines(results))
    return int(any(result.status == "failed" for result in results))


def main() -> int:
    arguments = parse_arguments(registry.discover())
    return run(arguments.checks, arguments.gpufl, arguments.out, arguments.time_limit)


if __name__ == "__main__":
    sys.exit(main())
