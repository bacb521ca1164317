//! How a session ends.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use cupti_sys::cupti::Version;

use super::shared::{self, Shared};
use super::{SHORT_WAIT_NS, Session, replayers, traced_graphs};
use crate::clock::{self, MILLISECOND, SECOND};
use crate::gate::EVERY_THREAD;
use crate::{cupti, driver, guard, guest, process, stacks};

/// The longest that the job's threads are held while the GPU works off its queue.
const LONGEST_HOLD_NS: u64 = 2 * SECOND;
/// After a hold that failed, the job runs freely for this many times as long, and twice that after the next.
const BACKOFF: u64 = 10;
const LONGEST_BACKOFF_NS: u64 = 100 * LONGEST_HOLD_NS;
/// How long an idle GPU gets to say so.
const QUERY_NS: u64 = 5 * MILLISECOND;
/// After this many waits in vain for a graph or a thread that replays one, the session ends and CUPTI stays.
const MAX_MISSES: u32 = 8;
/// How long a thread that has just been called back gets to leave CUPTI.
const GRACE: Duration = Duration::from_millis(10);

/// Whether CUPTI knows of something that `cuptiFinalize` would break or wait for. It outlives the session.
static MUST_STAY: AtomicBool = AtomicBool::new(false);

impl Session {
    /// Looks for a safe moment to end. If it returns true, the session must be dropped at once. Otherwise
    /// it goes on as before, and can be asked again.
    ///
    /// `cuptiFinalize` stops the job's threads and waits for the GPU. A kernel can be waiting for one of
    /// those threads, as in a collective, and the job would then hang. So CUPTI is left only while the
    /// GPU has no work, and never during a stream capture. A silent job may be in one, and costs nothing
    /// to trace. So that session goes on until the job's next call, unless `is_awaited`: then CUPTI stays.
    pub fn try_to_end(&mut self, is_awaited: bool) -> bool {
        self.resume_records();
        let shared = self.shared.clone();
        if !shared.engines.stop(&shared.gate) || (self.is_silent() && !is_awaited) {
            return false;
        }
        // The job runs freely until what is queued now has finished, so an endless kernel holds nobody up.
        let now_ns = clock::monotonic();
        if now_ns < self.next_hold_ns {
            return false;
        }
        let since_ns = *self.draining_since_ns.get_or_insert(now_ns);
        self.flush(false);
        if shared
            .buffers
            .oldest_ns()
            .is_some_and(|lent_ns| lent_ns <= since_ns)
            || shared.gate.is_capturing()
        {
            return false;
        }
        self.draining_since_ns = None;

        let queue_ns = clock::monotonic() - since_ns;
        let timeout_ns =
            ((queue_ns + SHORT_WAIT_NS) << self.failed_holds.min(8)).min(LONGEST_HOLD_NS);
        let may_finalize = self.may_finalize() && !self.is_silent();
        // An upload is mostly followed by a replay, which ends the risk.
        if may_finalize && traced_graphs::are_at_risk() {
            (self.misses, self.is_resting) = (self.misses + 1, false);
            self.next_hold_ns = now_ns + SHORT_WAIT_NS;
            return false;
        }
        let calls = shared.gate.idle_count();
        let patience_ns = (timeout_ns << (self.misses / 2).min(3)).min(LONGEST_HOLD_NS);
        let is_missed = may_finalize && !self.hold_replayer(patience_ns);
        self.is_resting = is_missed && calls.is_some() && shared.gate.idle_count() == calls;
        if is_missed {
            shared.gate.release_exits();
            self.misses += u32::from(is_awaited || !self.is_resting);
            return false;
        }
        let held_ns = clock::monotonic();
        shared.gate.hold_exits(EVERY_THREAD);
        let idle_count = self.wait_until_idle(held_ns, timeout_ns);
        // The job may have made its first call or its first graph meanwhile.
        let has_ended =
            idle_count.is_some_and(|calls| match self.may_finalize() && !self.is_silent() {
                true => self.finalize(calls),
                false => self.disable_activity(),
            });
        let stall_ns = clock::monotonic() - held_ns;
        self.stall_ns += stall_ns;
        if !has_ended {
            shared.gate.release_exits();
            let backoff_ns = (BACKOFF * stall_ns) << self.failed_holds.min(6);
            self.next_hold_ns = clock::monotonic() + backoff_ns.min(LONGEST_BACKOFF_NS);
            self.failed_holds += 1;
        }
        has_ended
    }

    /// Whether the job makes no calls, so that waiting for a moment to end costs it nothing.
    pub fn is_idle(&self) -> bool {
        self.is_silent() || self.is_resting
    }

    /// Forgets the tries to end.
    pub fn stay(&mut self) {
        (self.draining_since_ns, self.next_hold_ns, self.failed_holds) = (None, 0, 0);
        (self.misses, self.is_resting) = (0, false);
    }

    /// Somebody waits for the end, so the next try is not put off.
    pub fn hurry(&mut self) {
        self.next_hold_ns = 0;
    }

    fn loose_replayer(&self) -> Option<u32> {
        replayers::find_loose(self.shared.number, &self.shared.gate.held_threads())
    }

    /// Holds a thread that may be about to replay a graph, if there is one, and says whether it could. The
    /// others run on meanwhile, since it may be waiting for them.
    fn hold_replayer(&self, timeout_ns: u64) -> bool {
        let (gate, deadline_ns) = (&self.shared.gate, clock::monotonic() + timeout_ns);
        while let Some(thread) = self.loose_replayer() {
            gate.hold_exits(thread);
            // Each look at a thread's state reads `/proc`, so those are rarer.
            for _ in 0..10 {
                std::thread::sleep(Duration::from_nanos(MILLISECOND));
                if gate.held_threads().contains(&thread) {
                    return true;
                }
            }
            if clock::monotonic() >= deadline_ns {
                return false;
            }
        }
        true
    }

    /// Waits for a moment at which no call is under way and every record is complete, and gives the gate's
    /// count of calls then.
    fn wait_until_idle(&self, held_ns: u64, timeout_ns: u64) -> Option<u64> {
        let Shared { gate, buffers, .. } = &*self.shared;
        loop {
            let waited_ns = clock::monotonic() - held_ns;
            // A thread that is held cannot launch meanwhile, so each one is worth waiting for.
            let is_settled = gate.holds_every_thread() || waited_ns >= SHORT_WAIT_NS / 2;
            if let Some(calls) = gate.idle_count().filter(|_| is_settled) {
                self.flush(false);
                if buffers.are_all_back() && gate.idle_count() == Some(calls) {
                    return (!gate.is_capturing()).then_some(calls);
                }
            }
            if waited_ns >= timeout_ns {
                return None;
            }
            std::thread::sleep(Duration::from_nanos(
                (waited_ns / 16).clamp(50_000, MILLISECOND),
            ));
        }
    }

    /// Whether the session is still to end with `cuptiFinalize`.
    pub fn may_finalize(&self) -> bool {
        self.can_finalize() && self.misses < MAX_MISSES && !guest::has_left_cupti_attached()
    }

    /// Whether the job can ever survive `cuptiFinalize`. An older CUPTI breaks the graphs that it has met.
    fn can_finalize(&self) -> bool {
        let has_seen_graphs = self.shared.has_seen_graphs.load(SeqCst);
        let must_stay = (self.shared.client.version < Version::V12_6 && has_seen_graphs)
            || (self.shared.has_lost_track.load(SeqCst) && !driver::can_query_contexts());
        !must_stay && !MUST_STAY.load(SeqCst)
    }

    /// Finalizes CUPTI, unless the GPU has work, a replay may come, or a call has come since the gate counted
    /// `calls`. It returns whether the session is over.
    fn finalize(&mut self, calls: u64) -> bool {
        let shared = self.shared.clone();
        let Shared {
            finalizer, gate, ..
        } = &*shared;
        if self.loose_replayer().is_some() || traced_graphs::are_at_risk() {
            // Such a miss has stopped the job, so there are only two.
            self.misses += MAX_MISSES / 2;
            return false;
        }
        // Work that was launched before the session has no records to wait for. The hold keeps a capture
        // from beginning while the driver is asked.
        let hold = gate.hold_entries(0).filter(|_| {
            !gate.is_capturing() && !self.is_gpu_busy() && gate.idle_count() == Some(calls)
        });
        if hold.is_none() {
            return false;
        }
        // A launch that begins during `cuptiFinalize` must not be given memory that is being freed.
        let had_activity = self.has_activity();
        self.disable_kinds();
        drop(hold);
        cupti::set_attached(false);
        let has_held_thread = !gate.held_threads().is_empty();
        finalizer.request(calls);
        gate.release_exits();
        if has_held_thread {
            guard::wait_for(|| (!finalizer.is_requested()).then_some(()));
        } else {
            // The job is idle, so this thread makes a call of its own, for its exit callback.
            driver::count_devices();
        }
        let is_over = finalizer.withdraw();
        if !is_over {
            // A call slipped in, and its work has no record to wait for.
            shared.has_lost_track.store(true, SeqCst);
            self.is_interrupted |= had_activity;
            self.resume_records();
        }
        is_over
    }

    /// A long copy or a capture can prevent it, so each try to end does this first.
    fn resume_records(&mut self) {
        if self.is_interrupted {
            let _ = self.enable_activity();
        }
    }

    fn is_gpu_busy(&self) -> bool {
        let deadline_ns = clock::monotonic() + QUERY_NS;
        // SAFETY: a context leaves the list before it is destroyed, and the lock is held meanwhile.
        let is_busy = |&context: &usize| unsafe {
            driver::is_busy(std::ptr::with_exposed_provenance_mut(context), deadline_ns)
        };
        driver::is_any_primary_busy(deadline_ns)
            || guard::lock(&self.shared.contexts).iter().any(is_busy)
    }

    /// Stops the records between the job's launches and copies, and says whether it could. CUPTI stays, and
    /// goes on slowing each launch. If it returns true, the session must be dropped.
    pub fn disable_activity(&mut self) -> bool {
        let shared = self.shared.clone();
        if !self.has_activity() {
            return true;
        }
        // Disabling a kind during one of its calls corrupts CUPTI's heap.
        let hold = || shared.gate.keep_trying_to_hold_entries(SECOND);
        let Some(_hold) = shared.engines.stop(&shared.gate).then(hold).flatten() else {
            return false;
        };
        self.disable_kinds();
        true
    }

    /// No launch or copy may be under way.
    fn disable_kinds(&mut self) {
        if self.shared.has_activity.swap(false, SeqCst) {
            drop(self.shared.flushers.write());
            let api = &self.shared.client.api;
            (self.kinds.drain(..)).for_each(|kind| _ = api.set_activity(kind, false));
            self.shared.flush_everything();
            self.shared.quiet_cuptis_thread(false);
        }
    }

    fn unsubscribe(&self) {
        let api = &self.shared.client.api;
        // The callbacks go off first, so that unsubscribing meets no call that is still in one.
        // SAFETY: the handle is our live subscription, and is not used afterwards.
        unsafe {
            (api.enable_all_callbacks)(0, self.handle());
            std::thread::sleep(GRACE);
            (api.unsubscribe)(self.handle());
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        cupti::set_attached(false);
        self.shared.gate.release_exits();
        // After a fatal error CUPTI has finalized itself, and any call would start it again.
        if self.shared.finalizer.has_succeeded() {
            self.shared.buffers.reclaim();
            traced_graphs::note_finalized();
        } else if self.shared.fatal_error.get().is_none() {
            self.disable_activity();
            self.unsubscribe();
            traced_graphs::note_unwatched();
            process::debug(format_args!("CUPTI stays"));
            // CUPTI remembers what it met, so later sessions must know of it.
            MUST_STAY.store(!self.can_finalize(), SeqCst);
        }
        shared::set_current(None);
        stacks::flush();
        process::debug(format_args!("session ended"));
    }
}
