//! Writes budgets and known stacks into shims.
//!
//! A write to a stuck job can block for ever. So each shim has a queue of its own, one thread at a
//! time works on it, and another thread is always free for the other shims.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use foldhash::HashMap;
use gpufl_abi::recognition::Pattern;
use gpufl_store::Timestamp;

use super::control::ControlAddress;
use crate::budget::Budget;
use crate::mutex::lock;

/// How long a shim stays exact after it was last asked to, in case the agent has died.
const LEASE: Duration = Duration::from_secs(5);
/// Past this many messages for one shim, new ones are dropped. Their stacks stay on the probe, and
/// budgets are sent again anyway.
const QUEUE_LENGTH: usize = 1024;
/// A thread with no work ends after this long, unless it is the only free one.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// For stacks, see [`gpufl_abi::recognition`].
#[derive(Clone)]
pub enum Message {
    Pattern(Box<Pattern>),
    Confirm(u64),
    /// The shim's patterns and keys no longer hold.
    Forget,
    /// This agent is new to the shim, and so has none of its windows.
    Greet,
    /// [`Budget::Off`] expires, so it must be repeated within [`LEASE`].
    Budget(Budget),
}

#[derive(Default)]
struct State {
    /// A shim is here while it is ready, or a thread works on it.
    queues: HashMap<ControlAddress, VecDeque<Message>>,
    ready: VecDeque<ControlAddress>,
    free_threads: usize,
    closed: bool,
}

struct Pool {
    state: Mutex<State>,
    changed: Condvar,
    deliver: Box<dyn Fn(ControlAddress, Message) + Send + Sync>,
}

/// Its threads end after it is dropped.
pub struct ShimWriter(Arc<Pool>);

impl ShimWriter {
    pub fn start() -> io::Result<Self> {
        Self::with(|shim, message| {
            if let Err(error) = write(shim, message) {
                tracing::debug!("cannot write to the shim of process {}: {error}", shim.pid);
            }
        })
    }

    fn with(deliver: impl Fn(ControlAddress, Message) + Send + Sync + 'static) -> io::Result<Self> {
        let pool = Arc::new(Pool {
            state: Mutex::default(),
            changed: Condvar::new(),
            deliver: Box::new(deliver),
        });
        pool.add_thread(&mut pool.lock())?;
        Ok(Self(pool))
    }

    pub fn send(&self, shims: impl IntoIterator<Item = ControlAddress>, message: &Message) {
        let state = &mut *self.0.lock();
        for shim in shims {
            let entry = state.queues.entry(shim);
            if matches!(entry, Entry::Vacant(_)) {
                state.ready.push_back(shim);
                self.0.changed.notify_one();
            }
            let queue = entry.or_default();
            // Drop the queued messages that this one supersedes, which also makes room for it.
            let is_budget = |message: &Message| matches!(message, Message::Budget(_));
            match message {
                Message::Forget => {
                    queue.retain(|old| is_budget(old) || matches!(old, Message::Greet))
                }
                Message::Budget(_) => queue.retain(|old| !is_budget(old)),
                _ => {}
            }
            if queue.len() < QUEUE_LENGTH {
                queue.push_back(message.clone());
            }
        }
    }
}

impl Drop for ShimWriter {
    fn drop(&mut self) {
        self.0.lock().closed = true;
        self.0.changed.notify_all();
    }
}

impl Pool {
    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn add_thread(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        let pool = self.clone();
        let builder = std::thread::Builder::new().name("teach".into());
        builder.spawn(move || pool.work())?;
        state.free_threads += 1;
        Ok(())
    }

    fn work(self: &Arc<Self>) {
        // Tracking takes the same lock, and must not wait for a thread that gets no CPU.
        crate::priority::raise();
        while let Some(shim) = self.next_shim() {
            while let Some(message) = self.next_message(shim) {
                (self.deliver)(shim, message);
            }
        }
    }

    /// Waits for a shim to work on. With `None`, the thread ends.
    fn next_shim(self: &Arc<Self>) -> Option<ControlAddress> {
        let is_idle = |state: &mut State| state.ready.is_empty() && !state.closed;
        loop {
            let waited = (self.changed).wait_timeout_while(self.lock(), IDLE_TIMEOUT, is_idle);
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            if is_idle(&mut state) && state.free_threads == 1 {
                continue;
            }
            state.free_threads -= 1;
            let shim = state.ready.pop_front()?;
            if state.free_threads == 0
                && let Err(error) = self.add_thread(&mut state)
            {
                tracing::debug!("cannot start a thread: {error}");
            }
            return Some(shim);
        }
    }

    /// With `None`, the thread is free again.
    fn next_message(&self, shim: ControlAddress) -> Option<Message> {
        let mut state = self.lock();
        let message = state.queues.get_mut(&shim).and_then(VecDeque::pop_front);
        if message.is_none() {
            state.queues.remove(&shim);
            state.free_threads += 1;
        }
        message
    }
}

fn write(address: ControlAddress, message: Message) -> io::Result<()> {
    let shim = address.open()?;
    match message {
        Message::Pattern(pattern) => shim.teach(*pattern),
        Message::Confirm(key) => shim.confirm(key),
        Message::Forget => shim.forget_stacks(),
        Message::Greet => shim.greet(),
        Message::Budget(Budget::Ppm(ppm)) => shim.set_budget(ppm),
        Message::Budget(Budget::Off) => {
            shim.stay_exact_until(Timestamp::now().after(LEASE).0 as u64)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_stuck_job_holds_up_no_other_and_is_still_told_to_forget() {
        let shim = |pid| [ControlAddress { pid, address: 0 }];
        let memory = Arc::new(Mutex::new(()));
        let stuck = memory.lock().unwrap();
        let (begin, begun) = mpsc::channel();
        let locked = memory.clone();
        let shim_writer = ShimWriter::with(move |shim, message| {
            (begin.send((shim.pid, matches!(message, Message::Forget)))).unwrap();
            drop((shim.pid == 1).then(|| locked.lock()));
        })
        .unwrap();
        shim_writer.send(shim(1), &Message::Confirm(0));
        assert_eq!(begun.recv(), Ok((1, false)));
        for key in 0..2 * QUEUE_LENGTH as u64 {
            shim_writer.send(shim(1), &Message::Confirm(key));
        }
        shim_writer.send(shim(1), &Message::Forget);
        shim_writer.send(shim(2), &Message::Confirm(0));
        assert_eq!(begun.recv(), Ok((2, false)));
        drop((stuck, shim_writer));
        assert_eq!(Vec::from_iter(begun), [(1, true)]);
    }
}
