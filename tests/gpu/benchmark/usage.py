"""What a run of gpufl uses of the machine."""

import os
import re
from pathlib import Path

from harness.recording import Recording


def cpu_seconds(pid: int) -> float:
    """Of all its threads, in user and kernel mode. It can be read until the process is reaped."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid: int, field: str = "VmRSS") -> int:
    found = re.search(rf"^{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M)
    return int(found[1]) * 1024 if found else 0


def memory_bytes(pid: int) -> int:
    """Its own pages and its eBPF maps. The resident size would count each ring twice."""
    maps = {}
    for descriptor in Path(f"/proc/{pid}/fdinfo").iterdir():
        try:
            text = descriptor.read_text()
        except OSError:
            continue
        facts = dict(re.findall(r"^(\w+):\s*(\d+)$", text, re.M))
        if "map_id" in facts:
            maps[facts["map_id"]] = int(facts["memlock"])
    binary, is_binary = os.readlink(f"/proc/{pid}/exe"), False
    code = 0
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        if re.match(r"[0-9a-f]+-", line):
            is_binary = line.endswith(binary) or ".so" in line
        elif is_binary and line.startswith("Rss:"):
            code += int(line.split()[1]) * 1024
    return resident_bytes(pid, "RssAnon") + code + sum(maps.values())


def bytes_per_kernel(recording: Recording) -> float:
    kernels = recording.table("kernels", ["weight"])
    size = sum(file.stat().st_size for file in recording.folder.glob("kernels/*/*.parquet"))
    return size / int(kernels.num_rows) if kernels else 0.0


def thread_seconds(pid: int, name: str) -> float:
    """The CPU time of a process's thread, to the nanosecond."""
    tasks = Path(f"/proc/{pid}/task").iterdir()
    [task] = (task for task in tasks if (task / "comm").read_text().strip() == name)
    return int((task / "schedstat").read_text().split()[0]) / 1e9
