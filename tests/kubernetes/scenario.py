"""Runs the chart's agent and some pods under a real containerd: scenario.py PREPARED.

It takes the whole machine, so `cargo xtask kubernetes` runs it in a guest.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from node import CDI_DEVICE, STATE, Container, Containerd, Json, Pod, wait_until
from rival import Rival

PREPARED = Path(sys.argv[1])
SHIM = "/.gpufl-shim/libgpufl_cupti_shim.so"
LOADED, UNLOADABLE, ABSENT = f"{SHIM} is loaded", f"{SHIM} is not loaded", "no shim"
CONNECTED = "connected to the container runtime"
GPU = {"NVIDIA_VISIBLE_DEVICES": "GPU-0"}
# What NVIDIA's runtime would mount.
DRIVER: Json = {"path": "/driver", "host_path": str(PREPARED / "driver"), "read_only": True}
ON_DRIVER = {"LD_LIBRARY_PATH": "/driver", "GPUFL_CUPTI_PATH": "/driver"}
STARTED = time.monotonic()


def expect(case: str, found: object, expected: object) -> None:
    assert found == expected, f"{case}: expected {expected!r}, and found {found!r}"
    print(f"ok after {time.monotonic() - STARTED:3.0f} s: {case}", flush=True)


class Agent:
    """The DaemonSet's pod, with its own arguments, capabilities, namespaces and volumes."""

    def __init__(self, name: str, port: int, *more: str) -> None:
        template = json.loads((PREPARED / "agent.json").read_text())
        spec, self.port = template["spec"], port
        [container] = spec["containers"]
        paths = {volume["name"]: volume["hostPath"]["path"] for volume in spec["volumes"]}
        self.store = paths["store"] = f"{paths['store']}/{name}"
        mounts = [DRIVER, {"path": "/bin/gpufl", "host_path": str(PREPARED / "gpufl")}]
        for mount in container["volumeMounts"]:
            source, read_only = paths[mount["name"]], mount.get("readOnly", False)
            mounts.append({"path": mount["mountPath"], "host_path": source, "read_only": read_only})
            Path(source).mkdir(parents=True, exist_ok=True)
        arguments = [argument.replace("9464", str(port)) for argument in container["args"]]
        command = shlex.join(
            ["gpufl", *arguments, "--max-overhead=off", "--cpu-frequency=0", *more]
        )
        pod = Pod(f"gpufl/{name}", template["metadata"]["annotations"], spec["hostPID"])
        self.container = pod.run(
            f"/bin/sh -c {shlex.quote(f'echo $$; exec {command}')}",
            variables={**GPU, **ON_DRIVER},
            mounts=mounts,
            security={"capabilities": container["securityContext"]["capabilities"]},
        )
        self.container.wait_for("profiling into")
        self.pid = next(int(line) for line in self.container.output().split("\n") if line.isdigit())

    def wait_for_series(self, *parts: str) -> None:
        def has_series() -> bool:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            page = opener.open(f"http://127.0.0.1:{self.port}/metrics").read().decode()
            return any(all(part in f"{line};" for part in parts) for line in page.splitlines())

        wait_until(f"/metrics has {parts}", has_series)

    def stop(self) -> dict[str, int]:
        """The GPU time that it stored, in nanoseconds, by pod."""
        os.kill(self.pid, signal.SIGTERM)
        self.container.result()
        report = [str(PREPARED / "gpufl"), "report", self.store, "--format=json"]
        processes = json.loads(subprocess.check_output(report, stderr=subprocess.PIPE))["processes"]
        name = "{namespace}/{pod}".format_map
        return {name(it["labels"]): it["gpu_time_ns"] for it in processes if it["gpu_time_ns"]}


def start_job(pod: Pod, name: str, **variables: str) -> tuple[Container, Callable[[int], None]]:
    """A job on the simulated driver, and a function that has it run kernels of 1,000 ns."""
    fifo = STATE / name
    os.mkfifo(fifo, 0o644)
    requests = os.open(fifo, os.O_RDWR)
    mounts = [DRIVER, {"path": "/requests", "host_path": str(fifo)}]
    script = 'echo "preloads $LD_PRELOAD"; /driver/job serve </requests'
    job = pod.run(script, variables={**GPU, **ON_DRIVER, **variables}, mounts=mounts)
    job.wait_for("ready")

    def launch(count: int) -> None:
        done = job.output().count("ok")
        os.write(requests, f"work {count}\n".encode())
        job.wait_for("ok", done + 1)

    return job, launch


def injects(pod: Pod, image: str = "glibc", **variables: str) -> str:
    return pod.run("/bin/injects", image, {**GPU, **variables}).result()


def check_images(pod: Pod) -> None:
    expect("a musl image runs in silence", injects(pod, "musl"), UNLOADABLE)
    expect("so does one with glibc 2.17", injects(pod, "old"), UNLOADABLE)
    plain = pod.run("/bin/injects; test ! -e /.gpufl-shim")
    expect("a container with no GPU is left alone", plain.result(), ABSENT)
    plain.remove()
    own = injects(pod, CUDA_INJECTION64_PATH="/tool.so")
    expect("another tool keeps its variable", own, "/tool.so is not loaded")
    volume = {"path": "/var", "host_path": str(PREPARED), "read_only": True}
    by_cdi = pod.run("/bin/injects", mounts=[volume], cdi_devices=[CDI_DEVICE])
    expect("a GPU by CDI, and a read-only /var", by_cdi.result(), LOADED)


def attempt(pod: Pod, name: str, before_start: Callable[[], object] = lambda: None) -> str:
    """What a GPU container prints, or why the runtime refuses it."""
    try:
        return pod.run("/bin/injects", variables=GPU, name=name, before_start=before_start).result()
    except AssertionError as error:
        return str(error)


def check_rival(containerd: Containerd, agent: Agent, pod: Pod) -> None:
    restarts = [attempt(pod, "restarts") for _ in range(2)]
    expect("a restarted container gets the shim again", restarts, [LOADED] * 2)
    rival = Rival()
    wait_until("the rival is synchronized", rival.is_ready.is_set)
    wait_until("it is in the list", lambda: "99-rival" in containerd.log.read_text())
    refusal = attempt(pod, "disputed")
    expect("the runtime refuses two claims", "both tried to set" in refusal or refusal, True)
    expect("so the retry is left alone", attempt(pod, "disputed"), "/rival.so is not loaded")
    agent.container.wait_for("could not create it with one")
    rival.stop()


def check_faults(containerd: Containerd, agent: Agent, pod: Pod) -> None:
    containerd.restart()
    agent.container.wait_for(CONNECTED, 2)
    expect("after containerd's restart", injects(pod), LOADED)

    os.kill(agent.pid, signal.SIGSTOP)
    expect("beside a frozen agent", injects(pod), ABSENT)
    os.kill(agent.pid, signal.SIGCONT)
    agent.container.wait_for(CONNECTED, 3)
    expect("once it has thawed", injects(pod), LOADED)

    check_rival(containerd, agent, pod)

    refusal = attempt(pod, "robbed", lambda: shutil.rmtree("/var/lib/gpufl-shim"))
    expect("runc refuses a mount whose source has gone", "gpufl-shim" in refusal, True)
    expect("so the retry has no shim", attempt(pod, "robbed"), ABSENT)
    agent.container.wait_for("does not find the agent's")

    # containerd logs this just before it asks its plugins. The agent dies with the question unread.
    def creations() -> int:
        return containerd.log.read_text().count("CDI devices from CRI")

    before = creations()
    os.kill(agent.pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        during = threads.submit(injects, pod)
        wait_until("a container is being created", lambda: creations() > before)
        os.kill(agent.pid, signal.SIGKILL)
        expect("as the agent is killed", during.result(), ABSENT)
    expect("after the agent's death", injects(pod), ABSENT)


def main() -> None:
    is_guest = "gpufl_test_guest=1" in Path("/proc/cmdline").read_text()
    assert is_guest or os.getpid() == 1, (
        "this takes the whole machine: run `cargo xtask kubernetes`"
    )
    containerd = Containerd(PREPARED / "images.tar")
    pod = Pod("team/trainer-0")
    start_job(Pod("team/early"), "early")

    first = Agent("first", 9464)
    first.wait_for_series("gpufl_launches_total", 'pod="early"', 'namespace="team"')
    job, launch = start_job(pod, "job", LD_PRELOAD="libm.so.6")
    launch(7)
    expect("a job's output and preload are its own", job.output(), "preloads libm.so.6\nready\nok")
    check_images(pod)
    _, launch_shy = start_job(Pod("team/shy", {"gpufl/trace": "false"}), "shy")
    first.wait_for_series('gpufl_processes{state="opted_out"} 1;')
    launch_shy(3)
    expect("a namespace opts out", injects(Pod("kube-system/dns")), ABSENT)

    # The second agent is also another plugin that wants the same variables and mount.
    second = Agent("second", 9465, "--cgroup=/kubepods/trainer-0")
    expect("beside another plugin", injects(pod), LOADED)
    second.wait_for_series('gpufl_processes{state="traced"} 1;')
    second.wait_for_series('gpufl_processes{state="no_shim"} 0;')
    launch(5)
    expect("the job is traced, and no other", first.stop(), {"team/trainer-0": 12_000})
    second.wait_for_series("gpufl_launches_total", 'pod="trainer-0"', " 5;")

    check_faults(containerd, second, pod)
    launch(1)


if __name__ == "__main__":
    try:
        main()
    except Exception:
        for log in [STATE / "containerd.log", *sorted(STATE.glob("logs/*"))]:
            print(f"--- {log}", *log.read_text().splitlines()[-15:], sep="\n")
        raise
