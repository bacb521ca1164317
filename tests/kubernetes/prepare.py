"""Builds what scenario.py needs, which would take minutes in a guest: prepare.py GPUFL OUT."""

import hashlib
import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import yaml
from node import NRI_SOCKET, PROJECT, TOOLS

GLIBC = ["libc.so.6", "libdl.so.2", "libgcc_s.so.1", "libm.so.6", "libpthread.so.0"]
LOADER = "lib64/ld-linux-x86-64.so.2"
OLD_ROOT = TOOLS / "old-glibc/x86_64-conda-linux-gnu/sysroot"


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def archive(files: dict[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def images(contents: dict[str, dict[str, Path]]) -> bytes:
    """What `docker save` would write. Each image also has a static shell, and by default sleeps."""
    files: dict[str, bytes] = {}
    manifest = []
    for name, paths in contents.items():
        paths = {"bin/sh": Path("/bin/busybox"), **paths}
        layer = archive({inside: path.read_bytes() for inside, path in paths.items()})
        config = {
            "architecture": "amd64",
            "os": "linux",
            "config": {"Cmd": ["/bin/sh", "-c", "sleep 100000"], "Env": ["PATH=/bin"]},
            "rootfs": {
                "type": "layers",
                "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"],
            },
        }
        files |= {f"{name}.tar": layer, f"{name}.json": json.dumps(config).encode()}
        tags = [f"localhost/{name}:latest"]
        manifest.append({"Config": f"{name}.json", "RepoTags": tags, "Layers": [f"{name}.tar"]})
    return archive({**files, "manifest.json": json.dumps(manifest).encode()})


def main() -> None:
    gpufl, out = (Path(argument).resolve() for argument in sys.argv[1:])
    driver, source = out / "driver", PROJECT / "tests/kubernetes/injects.c"
    run("sh", PROJECT / "tests/sim/build.sh", TOOLS, driver)
    headers = ["-isystem", str(TOOLS / "cuda13/include")]
    job = PROJECT / "tests/workloads/launches.c"
    run("gcc", "-O2", *headers, job, f"-L{driver}", "-lcuda", "-o", driver / "job")
    run("gcc", source, "-o", out / "glibc")
    run("musl-gcc", source, "-o", out / "musl")
    run(
        "gcc", f"--sysroot={OLD_ROOT}", f"-B{OLD_ROOT}/usr/lib64", source, "-ldl", "-o", out / "old"
    )
    run("strip", "--strip-debug", gpufl, "-o", out / "gpufl")

    glibc = {f"lib/{name}": Path("/lib/x86_64-linux-gnu", name) for name in GLIBC}
    names = [LOADER, "lib64/libc.so.6", "lib64/libdl.so.2", "lib64/libpthread.so.0"]
    musl = "lib/ld-musl-x86_64.so.1"
    contents = {
        "glibc": {**glibc, LOADER: Path("/", LOADER), "bin/injects": out / "glibc"},
        "old": {**{name: OLD_ROOT / name for name in names}, "bin/injects": out / "old"},
        "musl": {musl: Path("/", musl), "bin/injects": out / "musl"},
    }
    (out / "images.tar").write_bytes(images(contents))

    helm, chart = TOOLS / "linters/bin/helm", PROJECT / "deploy/helm/gpufl"
    rendered = run(helm, "template", "gpufl", chart, f"--set=nri.socket={NRI_SOCKET}")
    (out / "agent.json").write_text(json.dumps(yaml.safe_load(rendered)["spec"]["template"]))


if __name__ == "__main__":
    main()
