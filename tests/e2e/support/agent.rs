//! Runs `gpufl agent`. Every way of starting one confines it to the test's own processes.

mod faults;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Recording, Running, Session, TIMEOUT, gpufl_binary, text, wait_until};

fn unique_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub struct Agent {
    process: Running,
    pid: u32,
    address: String,
    store: String,
}

impl Agent {
    /// Follows `job` and its descendants.
    pub fn of(session: &Session, job: &Running, flags: &[&str]) -> Self {
        let pid = job.pid().to_string();
        Self::start(session, &[], &[&["--pid", &pid], flags].concat())
    }

    /// Follows `job` with the budget that a user gets by default.
    pub fn with_default_budget(session: &Session, job: &Running) -> Self {
        let unset = ["env", "-u", "GPUFL_MAX_OVERHEAD"];
        Self::start(session, &unset, &["--pid", &job.pid().to_string()])
    }

    pub fn of_cgroup(session: &Session, cgroup: &Cgroup, flags: &[&str]) -> Self {
        let path = text(&cgroup.path);
        Self::start(session, &[], &[&["--cgroup", &path], flags].concat())
    }

    /// Follows everything, as the first process of a PID namespace that stands for a host.
    pub fn of_new_host(session: &Session, flags: &[&str]) -> Self {
        let unshare = ["unshare", "--pid", "--kill-child", "--mount-proc"];
        Self::start_as_child(session, &unshare, flags)
    }

    /// A second agent, which follows everything on the host of [`Self::of_new_host`].
    pub fn another_on_host(&self, session: &Session) -> Self {
        let target = self.pid.to_string();
        let nsenter = ["nsenter", "--target", &target, "--pid", "--mount"];
        // nsenter's own fork would stop whenever the agent is frozen, and stay so.
        let fork = ["--no-fork", "sh", "-c", r#""$@"; exit"#, "sh"];
        Self::start_as_child(session, &[&nsenter[..], &fork].concat(), &[])
    }

    fn start_as_child(session: &Session, wrapper: &[&str], flags: &[&str]) -> Self {
        let mut agent = Self::start(session, wrapper, flags);
        let children = format!("/proc/{0}/task/{0}/children", agent.pid);
        let children = std::fs::read_to_string(children).unwrap();
        agent.pid = children.trim().parse().unwrap();
        agent
    }

    fn start(session: &Session, wrapper: &[&str], flags: &[&str]) -> Self {
        let (gpufl, shim) = (text(gpufl_binary()), session.path("shim"));
        let store = session.path(&format!("store-{}", unique_number()));
        let own = [&gpufl, "agent", "--store", &store, "--shim-dir", &shim];
        let words = [wrapper, &own, &["--listen", "0"], flags].concat();
        // Tests count exactly, unless their flags give a budget.
        let mut process = Running::start(session.command(&words).env("GPUFL_MAX_OVERHEAD", "off"));
        process.wait_for_stderr("profiling into");
        let stderr = process.stderr();
        let address = stderr.split_once("http://").unwrap().1.split('/').next();
        Self {
            pid: process.pid(),
            process,
            address: address.unwrap().into(),
            store,
        }
    }

    /// The command that runs `job` on the host of [`Self::of_new_host`].
    pub fn on_host(&self, session: &Session, job: &[&str]) -> std::process::Command {
        let target = self.pid.to_string();
        let nsenter = ["nsenter", "--target", &target, "--pid", "--mount"];
        session.command(&[&nsenter, job].concat())
    }

    pub fn wait_for_stderr(&mut self, words: &str) {
        self.process.wait_for_stderr(words);
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn store(&self) -> &str {
        &self.store
    }

    /// The whole response, with its status line and headers.
    pub fn get(&self, path: &str) -> String {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let request =
            format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
        stream.write_all(request.as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    /// The sum of the samples in `/metrics` that start with `gpufl_` and then `prefix`.
    pub fn metric(&self, prefix: &str) -> f64 {
        let (page, prefix) = (self.get("/metrics"), format!("gpufl_{prefix}"));
        let samples = page.lines().filter(|line| line.starts_with(&prefix));
        let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
        samples.map(value).sum()
    }

    /// Waits until exactly `count` processes are in `state`, such as `traced`.
    #[track_caller]
    pub fn wait_for(&self, count: u32, state: &str) {
        let metric = format!("processes{{state=\"{state}\"}}");
        wait_until(&format!("{metric} is {count}"), || {
            self.metric(&metric) == f64::from(count)
        });
    }

    /// What its descriptors are open on, but for its store and the connections to its server.
    pub fn open_files(&self) -> Vec<String> {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap();
        let targets = descriptors.flatten().flat_map(|fd| fd.path().read_link());
        let mut files = Vec::from_iter(targets.map(text));
        files.retain(|file| !file.starts_with(&self.store) && !file.starts_with("socket:"));
        files.sort();
        files
    }

    /// The names of its threads.
    pub fn threads(&self) -> Vec<String> {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap();
        let names =
            tasks.filter_map(|it| std::fs::read_to_string(it.ok()?.path().join("comm")).ok());
        names.map(|name| name.trim_end().into()).collect()
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid as i32), signal).unwrap();
    }

    /// Stops it as a service manager does, and gives its store.
    #[track_caller]
    pub fn stop(self) -> Recording {
        self.signal(Signal::SIGTERM);
        Recording::take(&self.store, self.process.wait().succeeded())
    }

    pub fn crash(self) {
        self.signal(Signal::SIGKILL);
        self.process.wait();
    }
}

/// An empty version 2 control group. Drop it after the processes that were put in it.
pub struct Cgroup {
    path: PathBuf,
}

impl Cgroup {
    /// It is `None` where there is no hierarchy that can be written to.
    pub fn new(suffix: &str) -> Option<Self> {
        let mounts = std::fs::read_to_string("/proc/self/mounts").unwrap();
        let unified = mounts.lines().find(|line| line.contains(" cgroup2 "))?;
        let (pid, number) = (std::process::id(), unique_number());
        let name = format!("gpufl-test-{pid}-{number}{suffix}");
        let path = PathBuf::from(unified.split(' ').nth(1)?).join(name);
        std::fs::create_dir(&path).ok()?;
        Some(Self { path })
    }

    /// Starts a workload in it that serves requests.
    pub fn serve(&self, session: &Session, job: &[&str]) -> Running {
        let mut job = self.start(session, job);
        job.expect("ready");
        job
    }

    pub fn start(&self, session: &Session, job: &[&str]) -> Running {
        let members = text(self.path.join("cgroup.procs"));
        let join = ["sh", "-c", r#"echo $$ > "$0" && exec "$@""#, &members];
        Running::start(&mut session.command(&[&join, job].concat()))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(&self.path);
    }
}
