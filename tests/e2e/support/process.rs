//! Child processes that a test can talk to, and that never outlive it.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use super::{TIMEOUT, wait_until};

/// Runs a command with no input to its end.
pub fn run(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

pub struct Running {
    child: Child,
    lines: Receiver<String>,
    stderr: File,
    peak_bytes: u64,
    reaped: bool,
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    /// What [`Running::line`] had not taken.
    pub stdout: String,
    pub stderr: String,
    /// The most resident memory that it was seen to have had.
    pub peak_bytes: u64,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let stderr = tempfile::tempfile().unwrap();
        let mut child = command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(stderr.try_clone().unwrap())
            .spawn()
            .unwrap_or_else(|error| panic!("starting {command:?}: {error}"));
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            let mut lines = stdout.lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        Self {
            child,
            lines,
            stderr,
            peak_bytes: 0,
            reaped: false,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// After `SIGSTOP`, it waits until every thread has stopped.
    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_raw(self.pid() as i32);
        kill(pid, signal).unwrap();
        if signal == Signal::SIGSTOP {
            let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
            waitid(Id::Pid(pid), flags).unwrap();
        }
    }

    pub fn send(&mut self, line: &str) {
        let sent = writeln!(self.child.stdin.as_mut().unwrap(), "{line}");
        assert!(sent.is_ok(), "it has ended:\n{}", self.stderr());
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        let line = self.lines.recv_timeout(TIMEOUT);
        line.unwrap_or_else(|error| panic!("no line came ({error}):\n{}", self.stderr()))
    }

    #[track_caller]
    pub fn expect(&mut self, line: &str) {
        assert_eq!(self.line(), line, "{}", self.stderr());
    }

    /// Has a workload that serves requests carry one out.
    #[track_caller]
    pub fn ask(&mut self, request: &str) {
        self.send(request);
        self.expect("ok");
    }

    pub fn stderr(&self) -> String {
        let mut bytes = vec![0; self.stderr.metadata().unwrap().len() as usize];
        self.stderr.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).into()
    }

    #[track_caller]
    pub fn wait_for_stderr(&mut self, words: &str) {
        wait_until(&format!("it says `{words}`"), || {
            let ended = self.child.try_wait().unwrap();
            self.reaped = ended.is_some();
            let said = self.stderr();
            assert!(ended.is_none() || said.contains(words), "it ended:\n{said}");
            said.contains(words)
        });
    }

    /// A size from `/proc/PID/status`, in bytes, while the process lives.
    fn memory(&self, field: &str) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).ok()?;
        let line = status.lines().find(|line| line.starts_with(field))?;
        Some(line.split_whitespace().nth(1)?.parse::<u64>().ok()? * 1024)
    }

    /// Closes its input, and waits for its end.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        self.child.stdin.take();
        self.wait()
    }

    /// Waits for its end, with its input still open.
    #[track_caller]
    pub fn wait(mut self) -> Finished {
        let mut status = None;
        wait_until("the process ends", || {
            self.peak_bytes = self.memory("VmHWM").unwrap_or(self.peak_bytes);
            status = self.child.try_wait().unwrap();
            status.is_some()
        });
        self.reaped = true;
        let lines = std::iter::from_fn(|| self.lines.recv_timeout(TIMEOUT).ok());
        Finished {
            status: status.unwrap(),
            stdout: lines.map(|line| line + "\n").collect(),
            stderr: self.stderr(),
            peak_bytes: self.peak_bytes,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Once it is reaped, its id may be another's.
        if !self.reaped {
            eprintln!("stderr of process {}:\n{}", self.pid(), self.stderr());
            let _ = killpg(Pid::from_raw(self.pid() as i32), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        let Self { status, stderr, .. } = &self;
        assert!(status.success(), "{status}:\n{}{stderr}", self.stdout);
        self
    }

    #[track_caller]
    pub fn failed(self) -> Self {
        assert!(!self.status.success(), "it succeeded: {self:?}");
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        self
    }
}
