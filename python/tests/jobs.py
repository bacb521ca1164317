"""Runs programs on the simulated driver, as some user, in the oldest Python that is supported."""

import os
import pwd
import subprocess
import tempfile
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]
TOOLS = REPOSITORY / "target/tools"
FIXTURES = REPOSITORY / "tests/fixtures"

IMPORTS = "import os, sys; from gpufl_profiler import *"


class Jobs:
    def __init__(self, stage: Path, user: str) -> None:
        self.user = pwd.getpwnam(user)
        self.folder = Path(tempfile.mkdtemp(dir=stage))
        os.chown(self.folder, self.user.pw_uid, self.user.pw_gid)
        self.python = stage / "python/bin/python"
        self.gpufl = stage / "site-packages/gpufl_profiler/bin/gpufl"
        self.environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder),
            "GPUFL_SHIM_DIR": str(self.folder / "shim"),
            "LD_LIBRARY_PATH": str(stage / "sim"),
            "PYTHONPATH": str(stage / "site-packages"),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        self._stage = stage
        self._started: list[subprocess.Popen[str]] = []

    def command(self, *words: str | Path) -> list[str]:
        """The checkout may be closed to the user, so Python is mounted elsewhere for it."""
        mount = 'mount --bind "$0" "$1" && shift && exec "$@"'
        folders = [TOOLS / "notebook", self._stage / "python"]
        ids = [f"--reuid={self.user.pw_uid}", f"--regid={self.user.pw_gid}", "--clear-groups"]
        wrapper = ["unshare", "--mount", "sh", "-c", mount, *folders, "setpriv", *ids]
        return [str(word) for word in (*wrapper, *words)]

    def script(self, code: str) -> list[str | Path]:
        """The command that runs `code`, whose first line that is not empty is line 2."""
        (self.folder / "job.py").write_text(IMPORTS + textwrap.dedent(code))
        (self.folder / "job.py").chmod(0o644)
        return [self.python, "-u", "-Werror", "job.py"]

    def start(self, command: Sequence[str | Path]) -> "subprocess.Popen[str]":
        job = subprocess.Popen(
            self.command(*command),
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._started.append(job)
        return job

    def run(self, code: str, under: Sequence[str | Path] = (), status: int = 0) -> tuple[str, str]:
        """Returns what the program wrote to stdout and stderr."""
        job = self.start([*under, *self.script(code)])
        out, err = job.communicate()
        assert job.returncode == status, out + err
        return out, err

    def record(self, code: str) -> Any:
        """Runs a program under `gpufl record`, and returns its launches by kernel and range."""
        self.run(code, under=[self.gpufl, "record", "-o", "run", "--"])
        return self.launches("run", "range_path")

    def launches(self, recording: str | Path, *columns: str) -> dict[Any, int]:
        """Counts kernels by their name, or by their name and these columns."""
        from gpufl_profiler import Recording

        table = Recording(self.folder / recording).table("kernels").select(["name", *columns])
        rows = (tuple(row.values()) if columns else row["name"] for row in table.to_pylist())
        return dict(Counter(rows))

    def kill(self) -> None:
        for job in self._started:
            with job:
                job.kill()


def line(job: "subprocess.Popen[str]") -> str:
    """Waits for the program's next line of output."""
    assert job.stdout and job.stderr
    text: str = job.stdout.readline()
    assert text, job.stderr.read()
    return text.strip()


def tell(job: "subprocess.Popen[str]") -> None:
    assert job.stdin
    print(file=job.stdin, flush=True)
