//! The calls that are under way, which a use of CUPTI must not overtake.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use crate::{clock, guard};

const HOLD_NS: u64 = clock::MILLISECOND;
const ONE_ERA: u64 = 1 << 32;

/// Graph launches, for the choice between whole graphs and nodes.
pub static REPLAYS: Traffic = Traffic::new(HOLD_NS);
/// Copies and memsets, and graph launches, which may hold them. If their activity is disabled during
/// such a call, CUPTI withholds the thread's buffers for good, or corrupts its heap at the next flush.
pub static TRANSFERS: Traffic = Traffic::new(HOLD_NS);

/// One class of calls. It takes one holder at a time.
pub struct Traffic {
    /// The longest that a call is held up for another that is slow to return.
    hold_ns: u64,
    /// The number of resets, and in the low half how many calls are under way.
    inside: AtomicU64,
    is_held: AtomicBool,
    /// Whether a call has met the hold.
    is_awaited: AtomicBool,
}

/// What a call hands back as it leaves. After a reset it counts for nothing.
#[derive(Clone, Copy)]
pub struct Pass {
    era: u32,
}

impl Pass {
    fn at(inside: u64) -> Self {
        let era = (inside / ONE_ERA) as u32;
        Self { era }
    }
}

/// No call is under way, and new ones wait, while it lives.
pub struct Hold<'a>(&'a Traffic);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.is_held.store(false, SeqCst);
    }
}

impl Traffic {
    pub const fn new(hold_ns: u64) -> Self {
        Self {
            hold_ns,
            inside: AtomicU64::new(0),
            is_held: AtomicBool::new(false),
            is_awaited: AtomicBool::new(false),
        }
    }

    /// A call begins. It waits for a hold to end, but not for ever.
    pub fn enter(&self) -> Pass {
        let attempt = || {
            let pass = self.overtake();
            let is_held = self.is_held.load(SeqCst);
            if is_held {
                self.leave(pass);
                self.is_awaited.store(true, SeqCst);
            }
            (!is_held).then_some(pass)
        };
        (attempt().or_else(|| guard::wait_for(attempt))).unwrap_or_else(|| self.overtake())
    }

    /// A call begins, whether or not there is a hold.
    pub fn overtake(&self) -> Pass {
        Pass::at(self.inside.fetch_add(1, SeqCst))
    }

    pub fn leave(&self, pass: Pass) {
        let _ = self.inside.fetch_update(SeqCst, SeqCst, |inside| {
            (Pass::at(inside).era == pass.era).then(|| inside - 1)
        });
    }

    /// Whether its call has been counted since the last reset.
    pub fn counts(&self, pass: Pass) -> bool {
        Pass::at(self.inside.load(SeqCst)).era == pass.era
    }

    /// Forgets the calls that are under way, since their exits may never have come.
    pub fn reset(&self) {
        let era = self.inside.load(SeqCst) / ONE_ERA;
        self.inside.store((era + 1).wrapping_mul(ONE_ERA), SeqCst);
    }

    /// Waits for the calls that are under way. It gives up early once it is keeping another waiting.
    pub fn hold(&self, patience_ns: u64) -> Option<Hold<'_>> {
        if self.is_held.swap(true, SeqCst) {
            return None;
        }
        self.is_awaited.store(false, SeqCst);
        let (hold, mut deadline) = (Hold(self), clock::monotonic() + patience_ns);
        while !self.inside.load(SeqCst).is_multiple_of(ONE_ERA) {
            let now = clock::monotonic();
            if self.is_awaited.load(SeqCst) {
                deadline = deadline.min(now + self.hold_ns);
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
                None => std::thread::sleep(Duration::from_nanos(4 * self.hold_ns)),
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
        let traffic = Traffic::new(HOLD_NS);
        let pass = traffic.enter();
        assert!(traffic.insist(HOLD_NS).is_none());
        std::thread::scope(|scope| {
            scope.spawn(|| traffic.leave(pass));
            assert!(traffic.hold(FOR_EVER_NS).is_some());
        });
    }

    #[test]
    fn a_long_call_does_not_hold_the_others_up() {
        let traffic = Traffic::new(HOLD_NS);
        traffic.enter();
        std::thread::scope(|scope| {
            let holder = scope.spawn(|| traffic.hold(FOR_EVER_NS).is_some());
            while !holder.is_finished() {
                traffic.leave(traffic.enter());
            }
            assert!(!holder.join().unwrap());
        });
    }

    #[test]
    fn a_new_call_waits_for_the_hold() {
        let (traffic, has_entered) = (Traffic::new(HOLD_NS), AtomicBool::new(false));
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

    #[test]
    fn a_call_from_before_a_reset_neither_counts_nor_frees_another() {
        let traffic = Traffic::new(HOLD_NS);
        let old = traffic.enter();
        traffic.reset();
        assert!(traffic.hold(0).is_some());
        traffic.enter();
        traffic.leave(old);
        assert!(traffic.hold(0).is_none());
    }

    #[test]
    fn there_is_one_holder_at_a_time() {
        let traffic = Traffic::new(HOLD_NS);
        let hold = traffic.hold(0).unwrap();
        assert!((0..2).all(|_| traffic.hold(0).is_none()));
        drop(hold);
        assert!(traffic.hold(0).is_some());
    }
}
