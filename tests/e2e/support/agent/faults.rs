//! What tests of faults need of an agent: a store of their choice, signals and its memory.

use nix::libc;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use super::Agent;
use crate::support::{Recording, Running, Session, gpufl_binary, run, text, wait_until};

/// What `docs/security.md` promises, whatever the agent is fed.
const MEMORY_CAP: u64 = 512 << 20;

/// A thread that stands still until this is dropped.
struct Stopped(Pid);

impl Stopped {
    fn new(thread: Pid) -> Self {
        for request in [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT] {
            // SAFETY: neither request takes a pointer.
            let result = unsafe { libc::ptrace(request, thread.as_raw(), 0u64, 0u64) };
            assert_eq!(result, 0);
        }
        waitpid(thread, Some(WaitPidFlag::__WALL)).unwrap();
        Self(thread)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // SAFETY: the request takes no pointer.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0.as_raw(), 0u64, 0u64) };
    }
}

impl Agent {
    /// Follows `jobs`, and writes to `store`. It has not attached yet.
    pub fn spawn(session: &Session, store: &str, jobs: &[&Running], flags: &[&str]) -> Running {
        let pids = Vec::from_iter(jobs.iter().map(|job| job.pid().to_string())).join(",");
        let mut command = session.gpufl(&["agent", "--listen", "0", "--store", store]);
        command.env("GPUFL_MAX_OVERHEAD", "off");
        Running::start(command.args(["--pid", &pids]).args(flags))
    }

    /// As [`Self::spawn`], once it traces every job.
    pub fn writing_to(session: &Session, store: &str, jobs: &[&Running]) -> Self {
        let agent = Self::adopt(Self::spawn(session, store, jobs, &[]), store);
        agent.wait_for(jobs.len() as u32, "traced");
        agent
    }

    /// Follows everything on this machine, which must be a guest that exists for the tests.
    pub fn of_whole_guest(session: &Session) -> Self {
        crate::whole_host::assert_in_guest();
        Self::start(session, &[], &[])
    }

    /// Waits for an agent that was started with `--listen 0` to attach.
    pub fn adopt(mut process: Running, store: &str) -> Self {
        process.wait_for_stderr("profiling into");
        let stderr = process.stderr();
        let (_, url) = stderr.split_once("http://").unwrap();
        Self {
            pid: process.pid(),
            process,
            address: url.split('/').next().unwrap().into(),
            store: store.into(),
        }
    }

    /// Stops every thread of it while `meanwhile` runs.
    pub fn frozen(&self, meanwhile: impl FnOnce()) {
        self.signal(Signal::SIGSTOP);
        meanwhile();
        self.signal(Signal::SIGCONT);
    }

    /// The id of its thread with that name.
    pub fn thread(&self, name: &str) -> Pid {
        let mut tasks = std::fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap();
        let found = tasks.find_map(|task| {
            let task = task.ok()?;
            let comm = std::fs::read_to_string(task.path().join("comm")).ok()?;
            (comm.trim() == name).then(|| task.file_name().to_str()?.parse().ok())?
        });
        Pid::from_raw(found.unwrap())
    }

    /// Stops one thread of it while `meanwhile` runs, at a moment when that holds no lock.
    pub fn without_thread(&self, thread: Pid, meanwhile: impl FnOnce()) {
        let mut stopped = None;
        wait_until("the thread waits for work", || {
            let traced = Stopped::new(thread);
            let call = std::fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap();
            stopped = (call.starts_with(&format!("{} ", libc::SYS_futex))).then_some(traced);
            stopped.is_some()
        });
        meanwhile();
    }

    /// Waits until it has joined exactly `count` launches, whether or not it could store them.
    #[track_caller]
    pub fn wait_for_launches(&self, count: u32) {
        wait_until(&format!("it has seen {count} launches"), || {
            self.metric("launches_total") == f64::from(count)
        });
    }

    #[track_caller]
    pub fn assert_inside_memory_cap(&self) {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap();
        let (_, peak) = status.split_once("VmHWM:").expect("the agent has ended");
        let kibibytes: u64 = peak.split_whitespace().next().unwrap().parse().unwrap();
        eprintln!("the agent's peak memory: {} MiB", kibibytes >> 10);
        assert!(kibibytes << 10 < MEMORY_CAP);
    }

    /// As [`Self::stop`], for a store on another file system. It gives a copy.
    pub fn stop_and_copy(self, session: &Session) -> Recording {
        self.signal(Signal::SIGTERM);
        let (finished, copy) = (self.process.wait().succeeded(), session.path("copy"));
        run(&mut session.command(&["cp", "-a", &self.store, &copy])).succeeded();
        Recording::take(&copy, finished)
    }
}

impl Session {
    /// Puts the simulated driver where any user can load it.
    pub fn with_public_driver(self) -> Self {
        for library in ["libcuda.so.1", "libcupti.so.13"] {
            self.copy_in(self.driver(library));
        }
        let here = self.path("");
        self.with("LD_LIBRARY_PATH", &here)
            .with("GPUFL_CUPTI_PATH", &here)
    }

    /// Starts a copy of a workload that serves requests, as a user with no privileges.
    pub fn serve_as_nobody(&self, program: &str) -> Running {
        let nobody = ["setpriv", "--reuid=65534", "--regid=65534"];
        let copy = self.copy_in(program);
        self.serve(&[&nobody[..], &["--clear-groups", &copy, "serve"]].concat())
    }

    /// A copy of gpufl that any user can run.
    pub fn public_gpufl(&self) -> String {
        self.copy_in(text(gpufl_binary()))
    }
}
