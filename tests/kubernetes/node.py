"""A node with a real containerd, on which the test takes the kubelet's part."""

import itertools
import json
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parents[2]
TOOLS = PROJECT / "target/tools"
STATE = Path("/run/node")
SOCKET = STATE / "containerd.sock"
NRI_SOCKET = STATE / "nri/nri.sock"
TIMEOUT = 600

# Under emulation an answer can take longer than NRI's usual two seconds.
CONFIG = f"""
version = 2
root = "{STATE}/root"
state = "{STATE}/state"
grpc.address = "{SOCKET}"

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/musl:latest"
enable_cdi = true
cdi_spec_dirs = ["{STATE}/cdi"]
disable_apparmor = true
restrict_oom_score_adj = true
cni.conf_dir = "{STATE}/cni"

[plugins."io.containerd.internal.v1.opt"]
path = "{STATE}/opt"

[plugins."io.containerd.nri.v1.nri"]
disable = false
socket_path = "{NRI_SOCKET}"
plugin_path = "{STATE}/plugins"
plugin_request_timeout = "8s"
plugin_registration_timeout = "60s"
"""
CDI_DEVICE = "nvidia.com/gpu=0"
CDI = {
    "cdiVersion": "0.5.0",
    "kind": "nvidia.com/gpu",
    "devices": [
        {
            "name": "0",
            "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia0", "hostPath": "/dev/null"}]},
        }
    ],
}

Json = dict[str, Any]


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.2)


def call(method: str, **request: object) -> Json:
    proto = ["-import-path", str(Path(__file__).parent), "-proto", "cri.proto"]
    grpcurl = [str(TOOLS / "kubernetes/bin/grpcurl"), "-plaintext", *proto]
    grpcurl += ["-connect-timeout", str(TIMEOUT), "-d", json.dumps(request)]
    command = [*grpcurl, f"unix://{SOCKET}", f"runtime.v1.RuntimeService/{method}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, f"{method} failed: {done.stderr}"
    return dict(json.loads(done.stdout))


class Containerd:
    def __init__(self, images: Path) -> None:
        (STATE / "cdi").mkdir(parents=True)
        (STATE / "cdi/nvidia.json").write_text(json.dumps(CDI))
        (STATE / "config.toml").write_text(CONFIG)
        folders = [TOOLS / "containerd/usr/bin", TOOLS / "kubernetes/bin"]
        os.environ["PATH"] = ":".join([*map(str, folders), os.environ["PATH"]])
        self.log = STATE / "containerd.log"
        self.start()
        load = ["ctr", f"--address={SOCKET}", "--namespace=k8s.io", "images", "import", str(images)]
        subprocess.run(load, check=True, stdout=subprocess.DEVNULL)

    def start(self) -> None:
        with self.log.open("w") as log:
            command = ["containerd", "--log-level=debug", f"--config={STATE}/config.toml"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until("containerd is up", lambda: "Start streaming server" in self.log.read_text())

    def restart(self) -> None:
        self.process.kill()
        self.process.wait()
        self.start()


@dataclass
class Container:
    id: str
    log: Path

    def output(self) -> str:
        """Its standard output and errors together, without the runtime's times and streams."""
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return "\n".join("".join(line.split(" ", 3)[3:]) for line in lines)

    def wait_for(self, text: str, times: int = 1) -> None:
        def said() -> bool:
            output = self.output()
            assert output.count(text) >= times or "exited with" not in output, output
            return output.count(text) >= times

        wait_until(f"{self.log} has `{text}`", said)

    def result(self) -> str:
        """All that it printed, once it has succeeded."""
        self.wait_for("exited with")
        *output, status = self.output().splitlines()
        assert status == "exited with 0", self.output()
        return "\n".join(output)

    def remove(self) -> None:
        wait_until("it has ended", lambda: call("ContainerStatus", id=self.id).get("times"))
        call("RemoveContainer", id=self.id)


class Pod:
    """It has the host's network, so its containers' HOSTNAME is the node's name."""

    _numbers = itertools.count()

    def __init__(
        self, name: str, annotations: Mapping[str, str] = {}, host_pid: bool = False
    ) -> None:
        namespace, name = name.split("/")
        self.namespaces = {"network": "NODE", "pid": "NODE" if host_pid else "CONTAINER"}
        self.config = {
            "metadata": {"name": name, "uid": name, "namespace": namespace},
            "log_directory": str(STATE / "logs"),
            "annotations": dict(annotations),
            "linux": {
                "cgroup_parent": f"/kubepods/{name}",
                "security": {"namespaces": self.namespaces},
            },
        }
        self.id = call("RunPodSandbox", pod=self.config)["id"]

    def run(
        self,
        script: str,
        image: str = "glibc",
        variables: Mapping[str, str] = {},
        mounts: Sequence[Json] = (),
        security: Json | None = None,
        cdi_devices: Sequence[str] = (),
        name: str = "",
        before_start: Callable[[], object] = lambda: None,
    ) -> Container:
        """By default it has no privileges, and cannot write to its root."""
        attempt = next(self._numbers)
        log = f"container-{attempt}"
        security = security or {"user": {"id": 1000}, "capabilities": {"drop": ["ALL"]}}
        container = {
            "metadata": {"name": name or log, "attempt": attempt},
            "image": {"name": f"localhost/{image}:latest"},
            "command": ["/bin/sh", "-c", f'{script}; echo "exited with $?"'],
            "variables": [{"name": key, "value": value} for key, value in variables.items()],
            "mounts": list(mounts),
            "log_path": log,
            "linux": {"security": {"read_only": True, "namespaces": self.namespaces, **security}},
            "cdi_devices": [{"name": device} for device in cdi_devices],
        }
        created = call("CreateContainer", pod_id=self.id, container=container, pod=self.config)
        before_start()
        call("StartContainer", id=created["id"])
        return Container(created["id"], STATE / "logs" / log)
