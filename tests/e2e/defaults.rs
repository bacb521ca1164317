//! Each process is stored once, under its own labels.

use std::io::Write;
use std::net::TcpStream;

use nix::sys::signal::Signal;

use crate::sessions::debugged;
use crate::support::{
    Agent, Recording, Running, Session, program, python, script, totals, wait_until,
};

/// Has libcuda mapped, as `torchrun` has. Each child stays in Python for a while before its exec.
const LAUNCHER: &str = r#"
import ctypes, os, subprocess, sys
ctypes.CDLL("libcuda.so.1")
for rank in range(12):
    worker = subprocess.Popen(
        [sys.executable, sys.argv[1]], env={**os.environ, "RANK": str(rank)},
        stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, preexec_fn=lambda: sum(range(10**7)))
    worker.communicate(b"work\n")
"#;

/// The same, with workers that start one after another and run side by side.
const QUICK_LAUNCHER: &str = r#"
import ctypes, os, subprocess, sys, time
ctypes.CDLL("libcuda.so.1")
workers = []
for rank in range(72):
    workers.append(subprocess.Popen(
        [sys.executable, sys.argv[1]], env={**os.environ, "RANK": str(rank)},
        stdin=subprocess.PIPE, stdout=subprocess.DEVNULL))
    time.sleep(0.037)
for worker in workers:
    worker.communicate(b"work\n")
"#;

/// Launches a kernel itself, and on request runs two workers that have no `OTEL_SERVICE_NAME`.
const RELAY: &str = r#"
import os, subprocess, sys
sys.path.insert(0, os.path.dirname(sys.argv[1]))
import driver
driver.launch("own")
assert driver.cuda.cuCtxSynchronize() == 0
input()
del os.environ["OTEL_SERVICE_NAME"]
for rank in "01":
    subprocess.run([sys.executable, sys.argv[1]], env={**os.environ, "RANK": rank},
                   input=b"work\n", stdout=subprocess.DEVNULL, check=True)
print("ok", flush=True)
input()
"#;

/// Does what `setproctitle` does: it moves the variables, and writes over their block.
const TITLED: &str = r#"
import ctypes, os, runpy, sys
for name, value in os.environ.items():
    os.putenv(name, value)
start, _, _, end = map(int, open("/proc/self/stat").read().split()[47:51])
ctypes.memset(start, 0, end - start)
ctypes.memmove(start, b"worker SECRET", 13)
sys.path.insert(0, os.path.dirname(sys.argv[1]))
runpy.run_path(sys.argv[1])
"#;

const WORKERS: &str = "SELECT DISTINCT service_name, rank::INT
                       FROM kernels JOIN processes USING (process_id) ORDER BY 2";

#[test]
fn every_worker_of_a_launcher_has_its_own_labels() {
    for (launcher, workers) in [(LAUNCHER, 12), (QUICK_LAUNCHER, 72)] {
        let session = Session::new();
        std::fs::write(session.path("launcher.py"), launcher).unwrap();
        let recording = session.record(&[&python("3.12"), "launcher.py", &script("serve.py")]);
        let expected = Vec::from_iter((0..workers).map(|rank| format!("serve.py|{rank}")));
        assert_eq!(recording.sql(WORKERS), expected);
    }
}

#[test]
fn workers_that_are_gone_before_the_agent_looks_have_their_own_labels() {
    let session = Session::new().with_installed_shim();
    let session = session.with("OTEL_SERVICE_NAME", "launcher");
    let agent = Agent::of_new_host(&session, &[]);
    let words = [&python("3.12"), "-c", RELAY, &script("serve.py")];
    let mut launcher = Running::start(&mut agent.on_host(&session, &words));
    agent.wait_for(1, "traced");
    agent.frozen(|| launcher.ask(""));
    let stored = agent.stop().sql(WORKERS);
    assert_eq!(stored, ["serve.py|0", "serve.py|1", "launcher|null"]);
}

#[test]
fn a_worker_that_shows_no_script_goes_by_that_of_its_launcher() {
    let session = Session::new().with_installed_shim();
    let launcher = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]])";
    std::fs::write(session.path("llm.py"), launcher).unwrap();
    let mut job = session.serve(&[&python("3.12"), "llm.py", "-c", TITLED, &script("serve.py")]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.ask("work");
    assert_eq!(agent.stop().sql(WORKERS), ["llm.py|null"]);
}

#[test]
fn a_process_that_has_set_its_title_keeps_its_labels() {
    let session = Session::new().with_installed_shim();
    let session = session.with("RANK", 3).with("OTEL_SERVICE_NAME", "llm");
    let mut job = session.serve(&[&python("3.12"), "-c", TITLED, &script("serve.py")]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.ask("work");
    assert_eq!(agent.stop().sql(WORKERS), ["llm|3"]);
}

#[test]
fn two_agents_of_one_store_count_a_job_once_and_one_takes_over() {
    let session = Session::new().with_installed_shim();
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let first = Agent::of(&session, &job, &[]);
    first.wait_for(1, "traced");
    let (pid, store) = (job.pid().to_string(), first.store().to_owned());
    let words = ["agent", "--store", &store, "--pid", &pid, "--listen", "0"];
    let mut second = Running::start(session.gpufl(&words).args(["--max-overhead", "off"]));
    second.wait_for_stderr("another agent of this store follows");
    job.ask("both 100");
    wait_until("they are stored", || {
        first.metric("launches_total") == 100.0
    });
    first.crash();

    second.wait_for_stderr("serving");
    let said = second.stderr();
    let address = said
        .split_once("http://")
        .unwrap()
        .1
        .split('/')
        .next()
        .unwrap();
    wait_until("the second traces it", || {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let page = std::io::read_to_string(stream).unwrap();
        page.contains("processes{state=\"traced\"} 1")
    });
    job.ask("one 20");
    second.signal(Signal::SIGTERM);
    let store = Recording::take(&store, second.wait().succeeded());
    assert_eq!(store.kernel_counts(), totals([("both", 100), ("one", 20)]));
}

#[test]
fn record_does_not_call_a_gpu_idle_that_another_job_is_on() {
    let idle_beside = |others: &str| {
        let session = debugged(Session::new());
        let mut job = session.serve(&[&program("launches.c"), "serve"]);
        let pid = job.pid().to_string();
        let session = (session.with("CUDA_SIM_NVML_PID", others.replace("JOB", &pid)))
            .with("CUDA_SIM_NVML_IDLE_PID", 5_000_002);
        let store = session.path("recording");
        let record = Running::start(&mut session.gpufl(&["record", "-o", &store, "--pid", &pid]));
        job.wait_for_stderr("traced: ");
        for kernel in ["first", "second"] {
            job.ask(&format!("{kernel} 1"));
            session.wait_for_kernels(&store, kernel, 1);
        }
        record.signal(Signal::SIGINT);
        let report = session.recording(record.wait().succeeded()).report();
        report["totals"]["idle_ns"].as_u64().unwrap() > 0
    };
    // In a container, NVML may give the job's own process another pid.
    let lists = ["JOB", "JOB 5000001", "5000000", "5000000 5000001"];
    assert_eq!(lists.map(idle_beside), [true, false, true, false]);
    assert!(idle_beside("JOB 5000002"), "it only holds a context");
}
