//! The calls that are under way, which a switch of CUPTI must not overtake.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use crate::{clock, guard};

/// The longest that a call is held up for another that is slow to return.
const HOLD_NS: u64 = clock::MILLISECOND;
const RETRY: Duration = Duration::from_millis(4);

/// Graph launches, for the choice between whole graphs and nodes.
pub static REPLAYS: Traffic = Traffic::new();
/// Copies and memsets, and graph launches, which may hold them. If their activity is disabled during
/// such a call, CUPTI withholds the thread's buffers for good, or corrupts its heap at the next flush.
pub static TRANSFERS: Traffic = Traffic::new();

/// One class of calls. It takes one holder at a time.
pub struct Traffic {
    inside: AtomicU32,
    is_held: AtomicBool,
    /// Whether a call has met the hold.
    is_awaited: AtomicBool,
}

/// No call is under way, and new ones wait, while it lives.
pub struct Hold<'a>(&'a Traffic);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.is_held.store(false, SeqCst);
    }
}

pub fn lower(count: &AtomicU32) {
    let _ = count.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}

impl Traffic {
    const fn new() -> Self {
        Self {
            inside: AtomicU32::new(0),
            is_held: AtomicBool::new(false),
            is_awaited: AtomicBool::new(false),
        }
    }

    /// A call begins. It waits for a hold to end, but not for ever.
    pub fn enter(&self) {
        let attempt = || {
            self.inside.fetch_add(1, SeqCst);
            let is_held = self.is_held.load(SeqCst);
            if is_held {
                self.leave();
                self.is_awaited.store(true, SeqCst);
            }
            (!is_held).then_some(())
        };
        if attempt().or_else(|| guard::wait_for(attempt)).is_none() {
            self.inside.fetch_add(1, SeqCst);
        }
    }

    pub fn leave(&self) {
        lower(&self.inside);
    }

    /// Forgets the calls of an earlier subscription, whose exits never came.
    pub fn reset(&self) {
        self.inside.store(0, SeqCst);
    }

    /// Waits for the calls that are under way. It gives up early once it is keeping another waiting.
    pub fn hold(&self, patience_ns: u64) -> Option<Hold<'_>> {
        self.is_awaited.store(false, SeqCst);
        self.is_held.store(true, SeqCst);
        let (hold, mut deadline) = (Hold(self), clock::monotonic() + patience_ns);
        while self.inside.load(SeqCst) != 0 {
            let now = clock::monotonic();
            if self.is_awaited.load(SeqCst) {
                deadline = deadline.min(now + HOLD_NS);
            }
            if now >= deadline {
                return None;
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        Some(hold)
    }

    /// Tries again and again, and lets waiting calls through in between.
    pub fn insist(&self, patience_ns: u64) -> Option<Hold<'_>> {
        let deadline = clock::monotonic() + patience_ns;
        loop {
            let left_ns = deadline.checked_sub(clock::monotonic())?;
            match self.hold(left_ns) {
                None => std::thread::sleep(RETRY),
                hold => return hold,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FOR_EVER_NS: u64 = 3600 * clock::SECOND;

    #[test]
    fn a_hold_comes_when_the_last_call_has_left() {
        let traffic = Traffic::new();
        traffic.enter();
        assert!(traffic.insist(HOLD_NS).is_none());
        std::thread::scope(|scope| {
            scope.spawn(|| traffic.leave());
            assert!(traffic.hold(FOR_EVER_NS).is_some());
        });
    }

    #[test]
    fn a_long_call_does_not_hold_the_others_up() {
        let traffic = Traffic::new();
        traffic.enter();
        std::thread::scope(|scope| {
            let holder = scope.spawn(|| traffic.hold(FOR_EVER_NS).is_some());
            while !holder.is_finished() {
                traffic.enter();
                traffic.leave();
            }
            assert!(!holder.join().unwrap());
        });
    }

    #[test]
    fn a_new_call_waits_for_the_hold() {
        let (traffic, has_entered) = (Traffic::new(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            let _hold = traffic.hold(0).unwrap();
            scope.spawn(|| (traffic.enter(), has_entered.store(true, SeqCst)));
            while !traffic.is_awaited.load(SeqCst) {
                std::thread::yield_now();
            }
            assert!(!has_entered.load(SeqCst));
        });
        assert!(traffic.hold(0).is_none());
    }
}
