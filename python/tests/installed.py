"""Tries an installed wheel. `cargo xtask package` runs this in a new virtual environment."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import driver

import gpufl_profiler
from gpufl_profiler import Recording, profile, scope

command = Path(sys.prefix, "bin/gpufl")
package = Path(gpufl_profiler.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
files = [str(file) for file in metadata.files("gpufl-profiler") or []]
others = [file for file in files if not file.startswith("gpufl_profiler")]
assert [Path(file).name for file in others] == ["gpufl"], f"these could collide: {others}"
assert sum("/licenses/LICENSE-" in file for file in files) == 2, files
version = subprocess.check_output([command, "--version"], text=True).split()[1]
assert version == metadata.version("gpufl-profiler"), version

script = "import driver; driver.launch('whole'); driver.finish()"
subprocess.check_output([command, "record", "-o", "whole", "--", sys.executable, "-c", script])

# Another distribution may replace the command with its own.
command.write_text("#!/bin/sh\nexit 1\n")
assert Recording("whole").table("kernels")["name"].to_pylist() == ["whole"]
with profile(quiet=True) as run, scope("step"):
    driver.launch("part")
rows = run.table("kernels").select(["name", "range_path"]).to_pylist()
assert rows == [{"name": "part", "range_path": "step"}], rows
subprocess.check_output([sys.executable, "-m", "gpufl_profiler", "report", run.path])
