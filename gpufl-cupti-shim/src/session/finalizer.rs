//! Detaches CUPTI in the way that its header asks: once that has begun, every thread that reaches an exit
//! callback calls `cuptiFinalize`, and CUPTI coordinates them.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use crate::gate::Gate;
use crate::guard;

#[derive(Default)]
pub struct Finalizer {
    /// It changes only under the lock, and spares every other call that lock.
    is_requested: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The gate's count of calls when the job was found idle.
    idle_count: u64,
    /// How many threads are in `cuptiFinalize`.
    callers: u32,
    /// Whether it succeeded for any of them, once one has returned.
    has_succeeded: Option<bool>,
}

impl Finalizer {
    pub fn request(&self, idle_count: u64) {
        let mut state = guard::lock(&self.state);
        state.idle_count = idle_count;
        self.is_requested.store(true, SeqCst);
    }

    pub fn is_requested(&self) -> bool {
        self.is_requested.load(SeqCst)
    }

    /// It must be the last thing that an exit callback does. If a call has slipped in since the job was
    /// found idle, it drops the request instead.
    #[inline]
    pub fn finalize_if_requested(&self, gate: &Gate, finalize: impl FnOnce() -> bool) {
        if !self.is_requested() {
            return;
        }
        let mut state = guard::lock(&self.state);
        if state.callers == 0 && gate.idle_count() != Some(state.idle_count) {
            self.is_requested.store(false, SeqCst);
        }
        if self.is_requested() {
            state.callers += 1;
            drop(state);
            let has_succeeded = finalize();
            let mut state = guard::lock(&self.state);
            state.callers -= 1;
            *state.has_succeeded.get_or_insert_default() |= has_succeeded;
            self.is_requested.store(false, SeqCst);
        }
    }

    /// Ends the request, and says whether `cuptiFinalize` was called. No other call to CUPTI may be made
    /// until every thread is out of that, so it waits however long that takes.
    pub fn withdraw(&self) -> bool {
        loop {
            let state = guard::lock(&self.state);
            if state.callers == 0 {
                self.is_requested.store(false, SeqCst);
                return state.has_succeeded.is_some();
            }
            drop(state);
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    pub fn has_begun(&self) -> bool {
        let state = guard::lock(&self.state);
        state.callers != 0 || state.has_succeeded.is_some()
    }

    pub fn has_succeeded(&self) -> bool {
        guard::lock(&self.state).has_succeeded == Some(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_slipped_in_cancels_the_request_until_a_thread_has_begun() {
        let (finalizer, gate) = (Finalizer::default(), Gate::default());
        finalizer.request(gate.idle_count().unwrap());
        gate.leave(gate.enter(true));
        finalizer.finalize_if_requested(&gate, || unreachable!());
        assert!(!finalizer.is_requested() && !finalizer.withdraw());

        finalizer.request(gate.idle_count().unwrap());
        finalizer.finalize_if_requested(&gate, || {
            gate.leave(gate.enter(true));
            finalizer.finalize_if_requested(&gate, || false);
            finalizer.has_begun()
        });
        finalizer.finalize_if_requested(&gate, || unreachable!());
        assert!(finalizer.withdraw() && finalizer.has_succeeded());
    }
}
