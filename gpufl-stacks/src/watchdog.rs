//! Runs the calls that a stuck job or a dead mount can block for ever on a helper thread.
//!
//! Reading a process's memory, mappings or arguments takes its memory lock and can fault its pages
//! in. Opening or reading its files asks their file system. None of these calls has a timeout of its own.

use std::cell::Cell;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::libc::{major, minor};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A call is given up when this many checks have found it asleep. Waiting for a CPU does not count.
const MAX_CHECKS_ASLEEP: u32 = 10;
/// A large process holds its memory lock for seconds as it forks, which deserves no warning.
const WARNING_DELAY: Duration = Duration::from_secs(4);

/// What a call can be blocked by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Subject {
    Process(u32),
    /// The paths of a process, which can be followed while its memory is locked.
    Paths(u32),
    /// The file system with this device number.
    Mount(u64),
}

/// The helpers that were left in a call, each with its subject. They end when it returns.
static BLOCKED: Mutex<Vec<(Subject, JoinHandle<()>)>> = Mutex::new(Vec::new());

thread_local! {
    static HELPER: Cell<Option<Helper>> = const { Cell::new(None) };
    static IS_HELPER: Cell<bool> = const { Cell::new(false) };
}

struct Helper {
    calls: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    tid: u32,
    thread: JoinHandle<()>,
}

impl Helper {
    fn start() -> Option<Self> {
        let (calls, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let (started, tid) = mpsc::channel();
        let run = move || {
            let _ = started.send(nix::unistd::gettid().as_raw() as u32);
            IS_HELPER.set(true);
            queue.into_iter().for_each(|call| call());
        };
        let builder = thread::Builder::new().name("helper".into());
        let thread = builder.spawn(run).ok()?;
        Some(Self {
            calls,
            tid: tid.recv().ok()?,
            thread,
        })
    }

    fn is_runnable(&self) -> bool {
        let status = std::fs::read_to_string(format!("/proc/self/task/{}/status", self.tid));
        status.is_ok_and(|status| status.contains("State:\tR"))
    }
}

fn blocked() -> MutexGuard<'static, Vec<(Subject, JoinHandle<()>)>> {
    let mut blocked = BLOCKED.lock().unwrap_or_else(PoisonError::into_inner);
    blocked.retain(|(_, thread)| !thread.is_finished());
    blocked
}

/// Gives the result of a call that concerns process `pid`, or `None` if it blocks. Until that call
/// returns, no other is made for the process. So a stuck job costs one wait and one thread.
pub fn run<T: Send + 'static>(pid: u32, call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    run_for(Subject::Process(pid), call)
}

pub(crate) fn run_for<T: Send + 'static>(
    subject: Subject,
    call: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    // A helper's own caller gives up on it.
    if IS_HELPER.get() {
        return Some(call());
    }
    if blocked().iter().any(|(stuck, _)| *stuck == subject) {
        return None;
    }
    let helper = HELPER.take().or_else(Helper::start)?;
    let (done, result) = mpsc::channel();
    let call = Box::new(move || drop(done.send(call())));
    helper.calls.send(call).ok()?;
    let mut asleep = 0;
    while asleep < MAX_CHECKS_ASLEEP {
        match result.recv_timeout(CHECK_INTERVAL) {
            Ok(value) => {
                HELPER.set(Some(helper));
                return Some(value);
            }
            Err(RecvTimeoutError::Timeout) => asleep += u32::from(!helper.is_runnable()),
            Err(RecvTimeoutError::Disconnected) => return None,
        }
    }
    blocked().push((subject, helper.thread));
    let _ = thread::Builder::new().spawn(move || {
        if let Err(RecvTimeoutError::Timeout) = result.recv_timeout(WARNING_DELAY) {
            let name = match subject {
                Subject::Process(pid) | Subject::Paths(pid) => format!("process {pid}"),
                Subject::Mount(it) => format!("the mount of device {}:{}", major(it), minor(it)),
            };
            tracing::warn!("{name} seems stuck. gpufl goes on without waiting for it");
        }
    });
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_process_is_left_alone_until_its_call_returns() {
        let (stuck, other) = (u32::MAX, u32::MAX - 1);
        let (release, released) = mpsc::channel::<()>();
        assert_eq!(run(stuck, move || released.recv()), None);
        assert_eq!((run(stuck, || 1), run(other, || 2)), (None, Some(2)));
        drop(release);
        while run(stuck, || ()).is_none() {
            thread::yield_now();
        }
    }
}
