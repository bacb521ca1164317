"""Other injection libraries: how to switch each on, and how to read what it saw."""

import gzip
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmark.probe import Probe, has_probe


class Work(NamedTuple):
    start: int
    ns: int
    kernels: int = 1
    """Zero for a graph that was traced whole."""


class Peer:
    """Any library. Its cost is measured, and what it saw is not."""

    def __init__(self, library: Path) -> None:
        variables = ("LD_PRELOAD", "CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH")
        self.environment = dict.fromkeys(variables, str(library))

    def work(self) -> Iterator[Work]:
        """Called once the job has ended."""
        return iter(())


class GpuFlight(Peer):
    """Traces with stacks, into files of JSON lines."""

    def __init__(self, library: Path, logs: Path) -> None:
        super().__init__(library)
        self._logs = logs
        self.environment |= {
            "GPUFL_INJECT": "1",
            "GPUFL_INJECT_PROFILE": "comprehensive",
            "GPUFL_PROFILING_ENGINE": "Trace",
            "GPUFL_INJECT_UPLOAD": "0",
            "GPUFL_LOG_DIR": str(logs),
        }

    def work(self) -> Iterator[Work]:
        for log in self._logs.rglob("*.log*"):
            with gzip.open(log) if log.suffix == ".gz" else log.open("rb") as lines:
                for line in lines:
                    if b'"kernel_event_batch"' in line[:60]:
                        batch = json.loads(line)
                        start, ns = map(batch["columns"].index, ("dt_ns", "duration_ns"))
                        base = batch["base_time_ns"]
                        yield from (Work(base + row[start], row[ns]) for row in batch["rows"])
                    elif b'"graph_launch_event"' in line[:60]:
                        replay = json.loads(line)
                        yield Work(replay["start_ns"], replay["duration_ns"], 0)


class Parcagpu(Peer):
    """Reports only while its probes have a listener. This one walks no stacks, so costs less."""

    def __init__(self, library: Path, cores: Sequence[int]) -> None:
        super().__init__(library)
        self._launches = Probe(library, "cuda_correlation", cores)
        self._kernels = Probe(library, "kernel_executed", cores, 2)

    def work(self) -> Iterator[Work]:
        yield from (Work(start, end - start) for start, end in self._kernels.hits())
        self._launches.close()
        self._kernels.close()


def recognize(library: Path, logs: Path, cores: Sequence[int]) -> Peer:
    """It must be called before the job starts, which will run on `cores`."""
    if library.name == "libgpufl_inject.so":
        return GpuFlight(library, logs)
    return Parcagpu(library, cores) if has_probe(library, "kernel_executed") else Peer(library)
