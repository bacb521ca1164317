//! Tells the agent each second how far the process has come in its communicators, and where it stands
//! once it stops calling them.
//!
//! It has a thread of its own, which never calls CUDA. While a rank waits for a stuck collective,
//! `cuptiSubscribe` spins until that wait is over, and so does the worker that opens a window.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use gpufl_abi::nccl::Communicator;

use crate::batch::Batch;
use crate::clock::{self, MILLISECOND, SECOND};
use crate::{communicators, effort, guard, last_thread, stacks, transport};

const PERIOD_NS: u64 = SECOND;
/// After this long with no beat, the whole process was stopped, and that is not time spent waiting.
const SUSPENDED_NS: u64 = 10 * SECOND;
/// A process is asleep while it uses less than one part in this many of a core, or this much at once.
const ASLEEP_SHARE: u64 = 20;
const ASLEEP_BURST_NS: u64 = 100 * MILLISECOND;
/// The first stack is taken after this long with no call. Later ones come more and more seldom.
const FIRST_SNAPSHOT_NS: u64 = 2 * SECOND;
const LONGEST_SNAPSHOT_GAP_NS: u64 = 10 * SECOND;

static IS_STARTED: AtomicBool = AtomicBool::new(false);
/// It is `None` before the first communicator, and after the last beat.
static HEARTBEAT: Mutex<Option<Heartbeat>> = Mutex::new(None);

/// The worker calls this, to start the thread once there is a communicator. It inherits the worker's mask of signals.
pub fn start_if_needed() {
    let is_needed = || communicators::lock_with_timeout().is_some_and(|it| !it.open.is_empty());
    if !IS_STARTED.load(SeqCst) && is_needed() {
        *guard::lock(&HEARTBEAT) = Some(Heartbeat {
            worker: Some(clock::ThreadClock::current()),
            ..Heartbeat::default()
        });
        let builder = thread::Builder::new().name("gpufl-heartbeat".into());
        IS_STARTED.store(builder.stack_size(4 << 20).spawn(run).is_ok(), SeqCst);
    }
}

fn run() {
    // It must not keep a process alive whose own threads have ended.
    let beat = || {
        last_thread::helper_threads().is_none()
            && guard::lock(&HEARTBEAT)
                .as_mut()
                .map(Heartbeat::beat)
                .is_some()
    };
    while guard::catch(beat) == Some(true) {
        thread::sleep(Duration::from_nanos(PERIOD_NS));
    }
}

/// Sends the last counts, as the process exits.
pub fn finish() {
    if let Some(mut heartbeat) = guard::lock_with_timeout(&HEARTBEAT) {
        heartbeat.take().unwrap_or_default().beat();
    }
}

#[derive(Default)]
struct Heartbeat {
    /// The worker's CPU time is not the program's.
    worker: Option<clock::ThreadClock>,
    last_ns: u64,
    /// The count of calls at the last beat, and when that last changed.
    calls: Option<u64>,
    called_ns: u64,
    /// It is measured only while the process is quiet and an agent listens.
    effort_ns: Option<u64>,
    /// The effort that has gone beyond a sleeper's share.
    excess_ns: u64,
    awake_ns: u64,
    next_snapshot_ns: u64,
}

impl Heartbeat {
    fn beat(&mut self) -> Option<()> {
        let now_ns = clock::monotonic();
        let elapsed_ns = now_ns - std::mem::replace(&mut self.last_ns, now_ns);
        let (open, calls, threads) = {
            let all = communicators::lock_with_timeout().filter(|it| !it.open.is_empty())?;
            let open = Vec::from_iter(all.open.values().copied());
            (open, all.calls, all.callers())
        };
        if self.calls.is_none() {
            // This takes the loader's lock, which a rank may hold by the time that it is stuck.
            stacks::find_python();
        }
        if self.calls.replace(calls) != Some(calls) || elapsed_ns >= SUSPENDED_NS {
            (self.called_ns, self.effort_ns) = (now_ns, None);
        }
        let quiet_ns = now_ns - self.called_ns;
        if !transport::listening() {
            (self.effort_ns, self.next_snapshot_ns) = (None, 0);
            return None;
        }
        let asleep_ns = match quiet_ns {
            0 => 0,
            _ => self.asleep_ns(now_ns, elapsed_ns),
        };
        if quiet_ns < FIRST_SNAPSHOT_NS {
            self.next_snapshot_ns = 0;
        } else if now_ns >= self.next_snapshot_ns {
            self.next_snapshot_ns = now_ns + (quiet_ns / 2).min(LONGEST_SNAPSHOT_GAP_NS);
            stacks::send_snapshot(threads.into_iter().flatten());
        }
        let mut batch = Batch::new();
        for it in open {
            batch.add(|batch| {
                batch.event(
                    &Communicator {
                        quiet_ns,
                        asleep_ns,
                        ..it
                    },
                    b"",
                )
            });
        }
        batch.send();
        Some(())
    }

    /// For how long the program has been seen to do next to nothing.
    fn asleep_ns(&mut self, now_ns: u64, elapsed_ns: u64) -> u64 {
        let effort_ns = effort::total_ns().saturating_sub(self.worker.map_or(0, |it| it.read()));
        let before_ns = self.effort_ns.replace(effort_ns);
        let new_ns = effort_ns.saturating_sub(before_ns.unwrap_or(0));
        self.excess_ns =
            (self.excess_ns.saturating_add(new_ns)).saturating_sub(elapsed_ns / ASLEEP_SHARE);
        if before_ns.is_none() || self.excess_ns > ASLEEP_BURST_NS {
            (self.excess_ns, self.awake_ns) = (0, now_ns);
        }
        now_ns - self.awake_ns
    }
}
