"""Listens to a library's USDT probe with perf events alone, and reads two of its arguments."""

import ctypes
import mmap
import os
import re
import struct
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.job import JobError

_PERF_EVENT_OPEN = 298
_SAMPLE, _SAMPLE_REGS_USER = 9, 1 << 12
_RING_BYTES, _HEAD_OFFSET = 32 << 20, 1024
_REGISTERS = {
    **{name: bit for bit, name in enumerate(["rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp"])},
    **{f"r{number}": number + 8 for number in range(8, 16)},
}


def _readelf(library: Path) -> str:
    return subprocess.run(
        ["readelf", "-nlW", library], capture_output=True, text=True, check=False
    ).stdout


def has_probe(library: Path, name: str) -> bool:
    return f"Name: {name}\n" in _readelf(library)


class Probe:
    """Raises the semaphore, and keeps the first `count` arguments of each hit on these cores."""

    def __init__(self, library: Path, name: str, cores: Sequence[int], count: int = 0) -> None:
        elf = _readelf(library)
        note = re.search(rf"Name: {name}\s+Location: (\w+),.*Semaphore: (\w+)\s+\w+: (.*)", elf)
        if not note:
            raise JobError(f"{library} has no probe {name}")
        loads = [
            (int(at, 16), int(to, 16)) for at, to in re.findall(r"LOAD +(0x\w+) +(0x\w+)", elf)
        ]
        site, semaphore = (
            next(address - to + at for at, to in reversed(loads) if to <= address)
            for address in (int(note[1], 16), int(note[2], 16))
        )
        try:
            self._bits = [_REGISTERS[at.partition("@%")[2]] for at in note[3].split()[:count]]
        except KeyError:
            raise JobError(
                f"{name} has arguments in memory: build {library} with -DSTAP_SDT_ARG_CONSTRAINT=r"
            ) from None
        self._events = [self._open(library, site, semaphore, core) for core in cores]
        size = mmap.PAGESIZE + _RING_BYTES
        self._rings = [mmap.mmap(event, size) for event in self._events if count]

    def _open(self, library: Path, site: int, semaphore: int, core: int) -> int:
        path = ctypes.create_string_buffer(bytes(library))
        kind = int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
        attributes = ctypes.create_string_buffer(112)
        sampling = (1, _SAMPLE_REGS_USER) if self._bits else (0, 0)
        struct.pack_into("IIQQQ", attributes, 0, kind, 112, semaphore << 32, *sampling)
        mask = sum(1 << bit for bit in set(self._bits))
        struct.pack_into("QQQQ", attributes, 56, ctypes.addressof(path), site, 0, mask)
        libc = ctypes.CDLL(None, use_errno=True)
        event: int = libc.syscall(_PERF_EVENT_OPEN, attributes, -1, core, -1, ctypes.c_ulong(8))
        if event < 0:
            raise JobError(f"cannot probe {library}: {os.strerror(ctypes.get_errno())}")
        return event

    def hits(self) -> Iterator[list[int]]:
        """The rings are never drained, so they hold every hit unless one is full."""
        order = sorted(set(self._bits))
        for ring in self._rings:
            at, head = 0, struct.unpack_from("Q", ring, _HEAD_OFFSET)[0]
            if head > _RING_BYTES - mmap.PAGESIZE:
                raise JobError("a peer's probe fired more often than its ring holds")
            while at < head:
                kind, _, size = struct.unpack_from("IHH", ring, mmap.PAGESIZE + at)
                if kind == _SAMPLE:
                    values = struct.unpack_from(f"{len(order)}Q", ring, mmap.PAGESIZE + at + 16)
                    yield [values[order.index(bit)] for bit in self._bits]
                at += size

    def close(self) -> None:
        for ring in self._rings:
            ring.close()
        for event in self._events:
            os.close(event)
