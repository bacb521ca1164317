"""The Python package, as an unprivileged user installs and uses it.

GPUFL_WHEEL names the wheel. The wheels of ipykernel, nbclient and what they need must lie beside
it. GPUFL_SCRIPT may name another training script, with its arguments.
"""

import os
import pwd
import shlex
import shutil
import site
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness import expectations
from harness.context import WORKLOADS, Context
from harness.job import Command, Job
from harness.recording import Recording
from harness.registry import check
from harness.result import Result

NOBODY = pwd.getpwnam("nobody")


class Users:
    """A folder with the scripts, a virtual environment, and a home for root and for nobody."""

    def __init__(self, context: Context, folder: Path) -> None:
        self.context, self.folder = context, folder
        self.scripts, self.bin = folder / "scripts", folder / "nobody/venv/bin"
        shutil.copytree(WORKLOADS, self.scripts)
        script, *self.arguments = shlex.split(os.environ.get("GPUFL_SCRIPT", "")) or [
            str(WORKLOADS / "example.py")
        ]
        self.script = Path(shutil.copy(script, self.scripts))
        for name in ("root", "nobody/tmp", "wheels"):
            (folder / name).mkdir(parents=True)
        wheel = Path(os.environ["GPUFL_WHEEL"])
        self.wheel = Path(shutil.copy(wheel, folder))
        for other in set(wheel.parent.glob("*.whl")) - {wheel}:
            shutil.copy(other, folder / "wheels")
        for path in [folder, *folder.rglob("*")]:
            os.chown(path, NOBODY.pw_uid, NOBODY.pw_gid)

    def start(self, user: str, name: str, command: Command) -> Job:
        home = self.folder / user
        become: Command = []
        if user == "nobody":
            # With a /tmp of its own, the script can write to the same fixed path as root's does.
            mount = 'mount --bind "$HOME/tmp" /tmp && exec "$@"'
            ids = [f"--reuid={NOBODY.pw_uid}", f"--regid={NOBODY.pw_gid}", "--clear-groups"]
            become = ["unshare", "--mount", "sh", "-c", mount, "sh", "setpriv", *ids]
        environment = {
            "HOME": str(home),
            "PATH": f"{self.bin}:{os.environ['PATH']}",
            "PYTHONPATH": str(self.scripts),
            "PYTHONHASHSEED": "0",
            "GPUFL_SHIM_DIR": str(home / "shim"),
        }
        command = [*become, "env", "-C", home, *command]
        return self.context.start(f"{user}-{name}", command, environment)

    def install(self) -> None:
        venv = self.bin.parent
        self.start("nobody", "venv", [sys.executable, "-m", "venv", "--without-pip", venv]).finish()
        # --system-site-packages would miss a PyTorch that is itself in a virtual environment.
        (packages,) = venv.glob("lib/python*/site-packages")
        (packages / "system.pth").write_text("\n".join(site.getsitepackages()))
        (packages / "system.pth").chmod(0o644)
        pip: Command = [self.bin / "python", "-m", "pip", "install", "--no-index", "--no-compile"]
        wheels: Command = ["-f", self.folder / "wheels", self.wheel, "ipykernel", "nbclient"]
        self.start("nobody", "pip", [*pip, *wheels]).finish()

    def record(self, user: str, gpufl: Path, python: str | Path) -> Job:
        command: Command = [gpufl, "record", "-o", "script", "--", python, self.script]
        return self.start(user, "script", [*command, *self.arguments])

    def recording(self, user: str, name: str) -> Recording:
        """Opens a recording, and keeps it with the results."""
        kept = self.context.store(f"{user}-{name}")
        recording = Recording(shutil.copytree(self.folder / user / name, kept))
        kept.with_suffix(".txt").write_text(recording.describe())
        return recording

    def lines(self, recording: Recording) -> Counter[str]:
        """Counts kernels by their name, their ranges, and each line of a script or a cell."""
        counts: Counter[str] = Counter()
        for group in recording.kernels().groups:
            own = [
                str(frame)
                for frame in group.frames
                if any(part in (frame.file or "") for part in (str(self.scripts), "/ipykernel_"))
                and not (frame.file or "").endswith("/ipykernel_launcher.py")
            ]
            counts[f"{';'.join(own)} [{group.range_path}] {group.name}"] += group.count
        return counts


def expect_same(result: Result, label: str, found: Counter[str], roots: Counter[str]) -> None:
    differing = [key for key in sorted(found.keys() | roots.keys()) if found[key] != roots[key]]
    rows = [f"{found[key]}, and root has {roots[key]}: {key[:300]}" for key in differing[:8]]
    figure = f"{found.total()} kernels in {len(found)} groups, and root has {roots.total()}"
    result.expect(label, bool(roots) and not differing, "\n".join([figure, *rows]))


def expect_script(users: Users, jobs: list[Job]) -> None:
    result = users.context.result
    for job in jobs:
        job.finish()
    roots, nobodys = (users.recording(user, "script") for user in ("root", "nobody"))
    expect_same(result, "the script's kernels and lines", users.lines(nobodys), users.lines(roots))
    expectations.under_script(result, nobodys.kernels(), users.script.name)
    result.equal("its losses", nobodys.losses(), {})


def expect_notebook(users: Users, jobs: list[Job]) -> None:
    result = users.context.result
    facts = {user: job.finish() for user, job in zip(("root", "nobody"), jobs, strict=True)}
    for user, found in facts.items():
        result.equal(f"errors in {user}'s notebook", found.pop("errors"), [])
    roots = users.lines(users.recording("root", "cell0"))
    for user, cell in [("root", "cell1"), ("nobody", "cell0"), ("nobody", "cell1")]:
        recording = users.recording(user, cell)
        expect_same(result, f"{cell} as {user}", users.lines(recording), roots)
        kernels = recording.kernels()
        expectations.share(result, "  time under `step`", kernels, lambda g: g.calls("step"), 0.99)
        result.equal("  losses", recording.losses(), {})
    expected = {"torch_profiler": roots.total(), "tables": [roots.total()] * 2, "reports": 2}
    for user, found in facts.items():
        result.equal(f"what {user}'s notebook saw", found, expected)


@check("$GPUFL_WHEEL", "torch", "pip", "pandas", alone=True, timeout=120)
def wheel(context: Context) -> None:
    """From the wheel, nobody gets root's kernels and lines, for a script and a notebook's cell."""
    with tempfile.TemporaryDirectory(prefix="gpufl-wheel-", dir="/var/tmp") as folder:
        users = Users(context, Path(folder))
        try:
            scripts = [users.record("root", context.gpufl, sys.executable)]
            users.install()
            scripts.append(users.record("nobody", users.bin / "gpufl", "python"))
            notebook = [users.bin / "python", users.scripts / "in_notebook.py"]
            notebooks = [users.start(user, "notebook", notebook) for user in ("root", "nobody")]
            with context.part("the script"):
                expect_script(users, scripts)
            with context.part("the notebook"):
                expect_notebook(users, notebooks)
        finally:
            context.kill_jobs()
