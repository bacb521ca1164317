"""Puts the binary that GPUFL_BINARY names into the wheel. `cargo xtask package` runs this."""

import os
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Binary(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if "GPUFL_BINARY" not in os.environ:
            raise RuntimeError("the wheel holds gpufl's binary: build it by `cargo xtask package`")
        binary = os.path.abspath(os.environ["GPUFL_BINARY"])
        # The command is the binary itself, because a launcher in Python or sh would change the
        # environment and the signal dispositions that a recorded command inherits.
        build_data["shared_scripts"] = {binary: "gpufl"}
        # Another distribution may replace or remove that command, so the package has its own copy.
        build_data["force_include"] = {binary: "gpufl_profiler/bin/gpufl"}
        build_data["extra_metadata"] = {
            str(licence): f"licenses/{licence.name}"
            for licence in Path(self.root).parent.glob("LICENSE-*")
        }
        # auditwheel replaces the platform by the oldest manylinux that the binary runs on.
        tag = f"py3-none-linux_{os.environ['GPUFL_PROCESSOR']}"
        build_data.update(tag=tag, pure_python=False)
