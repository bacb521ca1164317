"""Lays the package out as pip would, around the debug binary, where any user can read it."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from jobs import REPOSITORY, TOOLS, Jobs

STAGE = pytest.StashKey[Path]()


def pytest_configure(config: pytest.Config) -> None:
    binary = Path(os.environ.get("GPUFL_TEST_BINARY", REPOSITORY / "target/debug/gpufl"))
    if not binary.exists():
        raise pytest.UsageError(f"{binary} is missing: run `cargo build --workspace`")
    stage = config.stash[STAGE] = Path(tempfile.mkdtemp(prefix="gpufl-pytest-"))
    config.add_cleanup(lambda: shutil.rmtree(stage))
    # Under this name its frames are library code, so source lines are those of the tests' programs.
    site = stage / "site-packages"
    shutil.copytree(REPOSITORY / "python/gpufl_profiler", site / "gpufl_profiler")
    (site / "gpufl_profiler/bin").mkdir()
    shutil.copy(binary, site / "gpufl_profiler/bin/gpufl")
    shutil.copy(REPOSITORY / "tests/workloads/driver.py", site)
    sys.path.insert(0, str(site))


@pytest.fixture(scope="session")
def stage(pytestconfig: pytest.Config) -> Path:
    assert os.geteuid() == 0, "the tests that record need root"
    stage = pytestconfig.stash[STAGE]
    subprocess.run(["sh", REPOSITORY / "tests/sim/build.sh", TOOLS, stage / "sim"], check=True)
    (stage / "python").mkdir()
    subprocess.run(["chmod", "-R", "a+rX", stage], check=True)
    return stage


def _jobs(stage: Path, user: str) -> Iterator[Jobs]:
    jobs = Jobs(stage, user)
    yield jobs
    jobs.kill()


@pytest.fixture
def jobs(stage: Path) -> Iterator[Jobs]:
    """Programs of an unprivileged user."""
    yield from _jobs(stage, "nobody")


@pytest.fixture
def root(stage: Path) -> Iterator[Jobs]:
    yield from _jobs(stage, "root")


@pytest.fixture(params=["root", "nobody"])
def either(stage: Path, request: pytest.FixtureRequest) -> Iterator[Jobs]:
    """Programs that are recorded with eBPF, and then without."""
    yield from _jobs(stage, request.param)
