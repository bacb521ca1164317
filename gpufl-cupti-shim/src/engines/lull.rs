//! Finds a moment at which no thread is giving the GPU work.
//!
//! With an engine on, CUPTI deadlocks if one thread flushes or drives the engine while another is
//! inside a launch. Nothing here runs while no engine is on.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use crate::{clock, guard};

/// How long to wait for calls to end, where the work can be put off.
pub const BRIEFLY: u64 = 5 * clock::MILLISECOND;
const ONE_ERA: u64 = 1 << 32;

/// The era, and in the low half how many threads are inside a call.
static BUSY: AtomicU64 = AtomicU64::new(0);
static IS_HELD: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The era in which this thread entered a call, and how deeply it is nested.
    static INSIDE: Cell<(u64, u32)> = const { Cell::new((0, 0)) };
    static IS_HOLDER: Cell<bool> = const { Cell::new(false) };
}

/// Forgets the calls whose exits came while no engine was on.
pub fn reset() {
    BUSY.store((BUSY.load(SeqCst) / ONE_ERA + 1) * ONE_ERA, SeqCst);
}

fn release(era: u64) {
    let _ = BUSY.fetch_update(SeqCst, SeqCst, |busy| {
        (busy / ONE_ERA == era).then(|| busy - 1)
    });
}

/// A call begins. It waits while there is a lull, but not for ever.
pub fn enter() {
    let (era, depth) = INSIDE.get();
    if depth != 0 && era == BUSY.load(SeqCst) / ONE_ERA {
        return INSIDE.set((era, depth + 1));
    }
    let attempt = || {
        let era = BUSY.fetch_add(1, SeqCst) / ONE_ERA;
        let is_free = !IS_HELD.load(SeqCst) || IS_HOLDER.get();
        if !is_free {
            release(era);
        }
        is_free.then_some(era)
    };
    let era = attempt().or_else(|| guard::wait_for(attempt));
    INSIDE.set(era.map_or((0, 0), |era| (era, 1)));
}

pub fn leave() {
    let (era, depth) = INSIDE.get();
    INSIDE.set((era, depth.saturating_sub(1)));
    if depth == 1 {
        release(era);
    }
}

/// New calls wait while it lives.
pub struct Lull(());

impl Lull {
    /// Gives up if the calls that are under way take longer than `patience_ns`.
    pub fn find(patience_ns: u64) -> Option<Self> {
        if IS_HELD.swap(true, SeqCst) {
            return None;
        }
        IS_HOLDER.set(true);
        let (lull, deadline) = (Self(()), clock::monotonic() + patience_ns);
        while !BUSY.load(SeqCst).is_multiple_of(ONE_ERA) {
            if clock::monotonic() >= deadline {
                return None;
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        Some(lull)
    }

    /// Tries again and again, so that one thread's long call does not hold the others up.
    pub fn insist() -> Option<Self> {
        guard::wait_for(|| {
            let lull = Self::find(BRIEFLY);
            if lull.is_none() {
                std::thread::sleep(Duration::from_nanos(4 * BRIEFLY));
            }
            lull
        })
    }
}

impl Drop for Lull {
    fn drop(&mut self) {
        IS_HOLDER.set(false);
        IS_HELD.store(false, SeqCst);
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
