"""Packs a run into a few small files, so that a failure can be studied on another machine."""

import dataclasses
import json
import shutil
import tarfile
from pathlib import Path

from harness.result import Result
from harness.runner import closing_lines

RECORDINGS_BYTES = 14 << 20
LOG_BYTES = 256 << 10
LOG_SUFFIXES = {".cmd", ".out", ".err", ".txt"}


def save(results: list[Result], machine: str, work: Path, out: Path) -> None:
    lines = [machine, *map(str, results), closing_lines(results)]
    (out / "results.txt").write_text("\n".join(lines) + "\n")
    checks = [{"status": result.status, **dataclasses.asdict(result)} for result in results]
    (out / "results.json").write_text(json.dumps({"machine": machine, "checks": checks}, indent=1))
    for product in work.glob("*/*.tar.gz"):
        shutil.copy(product, out)
    _save_logs(work, out / "logs.tar.gz")
    _save_recordings(results, work, out / "recordings.tar")


def _save_logs(work: Path, path: Path) -> None:
    with tarfile.open(path, "w:gz", compresslevel=6) as archive:
        for log in sorted(work.glob("*/*")):
            if log.suffix in LOG_SUFFIXES:
                if log.stat().st_size > LOG_BYTES:
                    text, half = log.read_bytes(), LOG_BYTES // 2
                    log.write_bytes(text[:half] + b"\n[cut]\n" + text[-half:])
                archive.add(log, log.relative_to(work))


def _save_recordings(results: list[Result], work: Path, path: Path) -> None:
    """Keeps as many recordings as fit: those of failed checks first, and small before large."""
    candidates = sorted(
        (result.status != "failed", folder_bytes(folder), folder)
        for result in results
        for folder in (work / result.name).glob("*.recording")
    )
    with tarfile.open(path, "w") as archive:
        for _, size, folder in candidates:
            if archive.offset + size <= RECORDINGS_BYTES:
                archive.add(folder, folder.relative_to(work))


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
