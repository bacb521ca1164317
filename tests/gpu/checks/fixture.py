"""Makes the example recording that the repository carries."""

import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import expectations
from harness.artifacts import folder_bytes
from harness.context import WORKLOADS, Context
from harness.registry import check

HOST = "gpu-host"
SIZE_LIMIT = 2_000_000


@check("torch")
def fixture(context: Context) -> None:
    """Leaves fixture.tar.gz: a small recording that names neither this host nor this checkout."""
    result = context.result
    with tempfile.TemporaryDirectory(prefix="example-", dir="/tmp") as neutral:
        shutil.copy(WORKLOADS / "model.py", neutral)
        script = shutil.copy(WORKLOADS / "example.py", Path(neutral, "train.py"))
        rename = f'echo {HOST} >/proc/sys/kernel/hostname && exec "$@"'
        job = context.start(
            "record",
            [
                *("unshare", "--uts", "sh", "-c", rename, "sh"),
                *(context.gpufl, "record", "-o", context.store("record")),
                *("--", sys.executable, script),
            ],
        )
        run = context.finish(job, "record")
    recording = run.recording
    with tarfile.open(context.folder / "fixture.tar.gz", "w:gz") as archive:
        archive.add(recording.folder, "recording")

    size = folder_bytes(recording.folder)
    result.expect("bytes", size < SIZE_LIMIT, size)
    tables = {path.name: recording.rows(path.name) for path in recording.folder.iterdir()}
    result.note("rows", {name: len(rows) for name, rows in sorted(tables.items()) if rows})
    result.equal("hosts", {row["host"] for row in tables.get("kernels", [])}, {HOST})
    text = str(tables) + " ".join(path.name for path in recording.folder.rglob("*"))
    private = [f"'{os.uname().nodename}'", f"{WORKLOADS.parents[2]}/", f"{Path.home()}/", "/home/"]
    result.equal("private names in it", [name for name in private if name in text], [])
    expectations.under_script(result, recording.gpu_time(), "train.py")
    expectations.complete(result, run)
