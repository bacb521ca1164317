"""Records part of a Python program with gpufl, and opens recordings.

with profile() as run:
    with scope("step"):
        train_step(model, batch)
kernels = run.table("kernels").to_pandas()
"""

from ._binary import BINARY, GpuflError
from ._diff import Diff
from ._profile import profile
from ._recording import Filters, Recording
from ._scope import scope

__all__ = ["BINARY", "Diff", "Filters", "GpuflError", "Recording", "profile", "scope"]
