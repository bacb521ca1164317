//! Runs the calls that a stuck job can block for ever on a helper thread.
//!
//! Reading a process's memory, mappings or arguments takes its memory lock and can fault its pages
//! in. Opening its files asks their file system. None of these calls has a timeout of its own.

use std::cell::Cell;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::procfs;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A call is given up when this many checks have found it asleep. Waiting for a CPU does not count.
const MAX_CHECKS_ASLEEP: u32 = 10;

/// The helpers that were left in a call, each with its process. They end when it returns.
static BLOCKED: Mutex<Vec<(u32, JoinHandle<()>)>> = Mutex::new(Vec::new());

thread_local! {
    static HELPER: Cell<Option<Helper>> = const { Cell::new(None) };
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
        procfs::status_field(self.tid, "State").is_some_and(|state| state.starts_with('R'))
    }
}

fn blocked() -> MutexGuard<'static, Vec<(u32, JoinHandle<()>)>> {
    let mut blocked = BLOCKED.lock().unwrap_or_else(PoisonError::into_inner);
    blocked.retain(|(_, thread)| !thread.is_finished());
    blocked
}

/// Gives the result of a call that concerns process `pid`, or `None` if it blocks. Until that call
/// returns, no other is made for the process. So a stuck job costs one wait and one thread.
pub fn run<T: Send + 'static>(pid: u32, call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    if blocked().iter().any(|(stuck, _)| *stuck == pid) {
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
    tracing::warn!("process {pid} seems stuck. gpufl goes on without waiting for it");
    blocked().push((pid, helper.thread));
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
