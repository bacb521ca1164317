//! Finds a moment at which no thread is giving the GPU work.
//!
//! With an engine on, CUPTI deadlocks if one thread flushes or drives the engine while another is
//! inside a launch. Nothing here runs while no engine is on.

use std::cell::Cell;

use crate::traffic::{Hold, Pass, Traffic};
use crate::{clock, guard};

/// How long to wait for calls to end, where the work can be put off.
pub const BRIEFLY: u64 = 5 * clock::MILLISECOND;

static WORK: Traffic = Traffic::new(BRIEFLY);

thread_local! {
    /// The pass of this thread's outermost call, and how many more are nested in it.
    static INSIDE: Cell<Option<(Pass, u32)>> = const { Cell::new(None) };
    static IS_HOLDER: Cell<bool> = const { Cell::new(false) };
}

/// Forgets the calls whose exits came while no engine was on.
pub fn reset() {
    WORK.reset();
}

/// A call begins. It waits while another thread has a lull, but not for ever.
pub fn enter() {
    INSIDE.set(Some(match INSIDE.get() {
        Some((pass, nested)) if WORK.counts(pass) => (pass, nested + 1),
        _ if IS_HOLDER.get() => (WORK.overtake(), 0),
        _ => (WORK.enter(), 0),
    }));
}

pub fn leave() {
    match INSIDE.take() {
        Some((pass, 0)) => WORK.leave(pass),
        Some((pass, nested)) => INSIDE.set(Some((pass, nested - 1))),
        None => {}
    }
}

/// Other threads' new calls wait while it lives.
pub struct Lull {
    _hold: Hold<'static>,
}

impl Lull {
    fn new(_hold: Hold<'static>) -> Self {
        IS_HOLDER.set(true);
        Self { _hold }
    }

    /// Gives up if the calls that are under way take longer than `patience_ns`.
    pub fn find(patience_ns: u64) -> Option<Self> {
        WORK.hold(patience_ns).map(Self::new)
    }

    /// Tries again and again, so that one thread's long call does not hold the others up.
    pub fn insist() -> Option<Self> {
        WORK.insist(guard::PATIENCE_NS).map(Self::new)
    }
}

impl Drop for Lull {
    fn drop(&mut self) {
        IS_HOLDER.set(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lull_comes_only_between_calls_and_lets_its_holder_through() {
        let elsewhere = || {
            std::thread::spawn(|| Lull::find(0).is_some())
                .join()
                .unwrap()
        };
        (0..2).for_each(|_| enter());
        leave();
        assert!(!elsewhere());
        leave();
        assert!(elsewhere());

        // An exit that was missed holds nothing up after a reset.
        enter();
        reset();
        let lull = Lull::find(0).unwrap();
        enter();
        leave();
        assert!(!elsewhere());
        drop(lull);
        assert!(elsewhere());
    }
}
