//! Counts the job's driver calls that are under way, and holds new ones while CUPTI must not meet any.
//!
//! A call is held inside one of its two callbacks, and never for longer than [`guard::TIMEOUT_NS`].

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use crate::{clock, guard, thread};

/// The longest that a call is held at its entry for another that is slow to return.
pub const ENTRY_HOLD_NS: u64 = 5 * clock::MILLISECOND;
const ONE_SUBMISSION: u64 = 1 << 32;
/// It stands for a thread's id in [`Gate::hold_exits`].
pub const EVERY_THREAD: u32 = u32::MAX;

/// A call that is under way.
#[derive(Clone, Copy)]
pub struct Ticket(u64);

#[derive(Default)]
pub struct Gate {
    /// Each counts calls in its low half, and in its high half those that submit work to a GPU.
    begun: AtomicU64,
    ended: AtomicU64,
    /// The thread that holds entries, or zero.
    holder: AtomicU32,
    /// The thread whose exits are held, or zero.
    exits_of: AtomicU32,
    /// Whether a call has met the latest hold of entries.
    has_waiter: AtomicBool,
    /// The threads that the hold of exits has stopped.
    held: Mutex<Vec<u32>>,
    /// How many threads have made a call.
    threads: AtomicU32,
    /// How many streams are known to be in capture.
    captures: AtomicU32,
}

/// While it lives, no other thread is submitting work, and those that try to wait.
pub struct EntryHold<'a>(&'a Gate);

impl Drop for EntryHold<'_> {
    fn drop(&mut self) {
        self.0.holder.store(0, SeqCst);
    }
}

impl Gate {
    /// A call begins.
    #[inline]
    pub fn enter(&self, submits_work: bool) -> Ticket {
        let ticket = Ticket(1 + u64::from(submits_work) * ONE_SUBMISSION);
        let try_enter = || {
            self.begun.fetch_add(ticket.0, SeqCst);
            let holder = self.holder.load(SeqCst);
            if holder == 0 || !submits_work || holder == thread::id() {
                return Some(());
            }
            self.leave(ticket);
            self.has_waiter.store(true, SeqCst);
            None
        };
        if try_enter().or_else(|| guard::wait_for(try_enter)).is_none() {
            self.begun.fetch_add(ticket.0, SeqCst);
        }
        ticket
    }

    #[inline]
    pub fn leave(&self, ticket: Ticket) {
        self.ended.fetch_add(ticket.0, SeqCst);
    }

    /// How many calls have begun, if all of them have ended.
    pub fn idle_count(&self) -> Option<u64> {
        let ended = self.ended.load(SeqCst);
        (self.begun.load(SeqCst) == ended).then_some(ended)
    }

    /// How many calls that submit work have ended. It is `None` during a capture, whose calls run nothing.
    pub fn submitted(&self) -> Option<u64> {
        (!self.is_capturing()).then(|| self.ended.load(SeqCst) / ONE_SUBMISSION)
    }

    fn is_submitting(&self) -> bool {
        let ended = self.ended.load(SeqCst);
        self.begun.load(SeqCst).wrapping_sub(ended) >= ONE_SUBMISSION
    }

    /// Waits for the submissions that are under way. It gives up early once it keeps another waiting.
    pub fn hold_entries(&self, timeout_ns: u64) -> Option<EntryHold<'_>> {
        (self
            .holder
            .compare_exchange(0, thread::id(), SeqCst, SeqCst))
        .ok()?;
        self.has_waiter.store(false, SeqCst);
        let (hold, mut deadline) = (EntryHold(self), clock::monotonic() + timeout_ns);
        while self.is_submitting() {
            let now = clock::monotonic();
            if self.has_waiter() {
                deadline = deadline.min(now + ENTRY_HOLD_NS);
            }
            if now >= deadline {
                return None;
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        Some(hold)
    }

    /// Tries to hold entries until the timeout, and lets the waiting calls through between tries.
    pub fn keep_trying_to_hold_entries(&self, timeout_ns: u64) -> Option<EntryHold<'_>> {
        let deadline = clock::monotonic() + timeout_ns;
        loop {
            match self.hold_entries(deadline.checked_sub(clock::monotonic())?) {
                None => std::thread::sleep(Duration::from_nanos(4 * ENTRY_HOLD_NS)),
                hold => return hold,
            }
        }
    }

    /// Stops a thread at the end of its next call, in [`Self::wait_at_exit`], and lets any other go.
    pub fn hold_exits(&self, thread: u32) {
        let mut held = guard::lock(&self.held);
        self.exits_of.store(thread, SeqCst);
        held.retain(|&id| thread == EVERY_THREAD || id == thread);
    }

    pub fn release_exits(&self) {
        self.hold_exits(0);
    }

    #[inline]
    pub fn wait_at_exit(&self) {
        let is_wanted = || [EVERY_THREAD, thread::id()].contains(&self.exits_of.load(SeqCst));
        if is_wanted() {
            guard::wait_for(|| {
                let mut held = guard::lock(&self.held);
                if !is_wanted() {
                    return Some(());
                } else if !held.contains(&thread::id()) {
                    held.push(thread::id());
                }
                None
            });
        }
    }

    pub fn held_threads(&self) -> Vec<u32> {
        guard::lock(&self.held).clone()
    }

    pub fn add_thread(&self) {
        self.threads.fetch_add(1, SeqCst);
    }

    pub fn holds_every_thread(&self) -> bool {
        self.held_threads().len() >= self.threads.load(SeqCst).max(1) as usize
    }

    fn has_waiter(&self) -> bool {
        self.has_waiter.load(SeqCst)
    }

    pub fn begin_capture(&self) {
        self.captures.fetch_add(1, SeqCst);
    }

    /// A launch made a graph node. Its capture may be older than the session.
    pub fn note_captured_launch(&self) {
        self.captures.fetch_max(1, SeqCst);
    }

    pub fn end_capture(&self) {
        let _ = (self.captures).fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }

    /// Anything that waits for the GPU would break a capture.
    pub fn is_capturing(&self) -> bool {
        self.captures.load(SeqCst) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FOR_EVER_NS: u64 = 3600 * clock::SECOND;

    #[test]
    fn entries_are_held_once_the_last_submission_has_left() {
        let gate = Gate::default();
        let (launch, _wait) = (gate.enter(true), gate.enter(false));
        assert!(gate.keep_trying_to_hold_entries(ENTRY_HOLD_NS).is_none());
        std::thread::scope(|scope| {
            scope.spawn(|| gate.leave(launch));
            assert!(gate.hold_entries(FOR_EVER_NS).is_some());
        });
        assert_eq!(gate.idle_count(), None);
    }

    #[test]
    fn a_long_call_does_not_hold_the_others_up() {
        let gate = Gate::default();
        gate.enter(true);
        std::thread::scope(|scope| {
            let holder = scope.spawn(|| gate.hold_entries(FOR_EVER_NS).is_some());
            while !holder.is_finished() {
                gate.leave(gate.enter(true));
            }
            assert!(!holder.join().unwrap());
        });
    }

    #[test]
    fn a_submission_waits_for_the_hold_unless_it_is_the_holders_own() {
        let (gate, has_entered) = (Gate::default(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            let _hold = gate.hold_entries(0).unwrap();
            assert!(gate.hold_entries(0).is_none());
            gate.leave(gate.enter(true));
            assert!(!gate.has_waiter());
            scope.spawn(|| (gate.enter(true), has_entered.store(true, SeqCst)));
            while !gate.has_waiter() {
                std::thread::yield_now();
            }
            assert!(!has_entered.load(SeqCst));
        });
        assert!(gate.hold_entries(0).is_none());
    }

    #[test]
    fn a_thread_counts_as_held_only_while_it_is() {
        let gate = Gate::default();
        gate.hold_exits(EVERY_THREAD);
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| (gate.wait_at_exit(), thread::id()).1);
            while gate.held_threads().is_empty() {
                std::thread::yield_now();
            }
            let held = gate.held_threads();
            gate.hold_exits(thread::id());
            assert_eq!(gate.held_threads(), []);
            assert_eq!(held, [waiter.join().unwrap()]);
        });
    }

    #[test]
    fn a_call_that_came_and_went_changes_the_idle_count() {
        let gate = Gate::default();
        let before = gate.idle_count().unwrap();
        gate.leave(gate.enter(false));
        assert!(gate.idle_count().unwrap() != before);
    }
}
