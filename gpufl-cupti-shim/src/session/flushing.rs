//! When and how CUPTI's records are collected.
//!
//! A job can end with no warning, by a signal, `_exit` or `exec`, and what CUPTI then holds is lost. So an
//! exact session collects records often, and also as a wait for the GPU returns.

use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use cupti_sys::activity::FLUSH_FORCED;
use cupti_sys::cupti::SUCCESS;
use gpufl_abi::batch::DropReason;

use super::shared::Shared;
use crate::batch::FLUSH_NS;
use crate::clock::{self, MILLISECOND};
use crate::{control, guard, guest, losses, nvtx, stacks, status};

pub const EXACT_FLUSH_NS: u64 = 25 * MILLISECOND;
/// Flushes may delay a job's waits by this much at once, and after that by one part in [`WAIT_SHARE`].
const WAIT_BURST_NS: u64 = 50 * MILLISECOND;
const WAIT_SHARE: u64 = 1000;
/// A period of flushing that no recording reaches in practice.
const NEVER_MS: u32 = 24 * 60 * 60 * 1000;

/// The time by which the job will have earned what flushes have cost its waits, in any session.
static WAITS_PAID_UNTIL_NS: AtomicU64 = AtomicU64::new(0);

impl Shared {
    /// A window's records are a sample anyway, and an engine must stop the job for each flush.
    pub fn flushes_promptly(&self) -> bool {
        self.window.is_none() && !self.engines.is_on()
    }

    /// Stops each full buffer from waking CUPTI's own thread, or undoes that.
    pub fn quiet_cuptis_thread(&self, is_quiet: bool) {
        let period_ms = match self.window {
            // That thread must not collect records while a patched kernel is being launched.
            _ if control::patches_kernels() => NEVER_MS,
            // Waking it costs a launch several microseconds, and buffers can be small.
            None => (FLUSH_NS / MILLISECOND) as u32,
            Some(_) => return,
        };
        if let Some(set_period) = self.client.api.flush_period {
            // SAFETY: the call takes no pointer. Zero is the default.
            unsafe { set_period(if is_quiet { period_ms } else { 0 }) };
        }
    }

    /// How long after one flush the next is due.
    pub fn flush_period_ns(&self) -> u64 {
        // Beside a long kernel, each flush searches the withheld buffers in vain.
        match self.buffers.withheld_ns() {
            Some(ns) if self.flushes_promptly() => (ns / 8).clamp(EXACT_FLUSH_NS, FLUSH_NS),
            _ => FLUSH_NS,
        }
    }

    /// Sends the work that this thread has just waited for, before the thread can end the process.
    #[inline(never)]
    pub fn flush_after_wait(&self) {
        let started_ns = clock::monotonic();
        if !self.flushes_promptly() {
            return;
        }
        // An engine may start, or the session end, until this is held.
        let flusher = guard::wait_for(|| self.flushers.try_read().ok());
        let paid_until_ns = WAITS_PAID_UNTIL_NS.load(Relaxed).max(started_ns);
        if paid_until_ns - started_ns > WAIT_BURST_NS * WAIT_SHARE
            || flusher.is_none()
            || !self.has_activity.load(SeqCst)
            || self.fatal_error.get().is_some()
            || !self.flushes_promptly()
            || self.gate.is_capturing()
            || self.buffers.are_all_back()
        {
            return;
        }
        stacks::flush();
        guest::bypass(|| self.flush(0));
        nvtx::lock_with_timeout()
            .as_deref_mut()
            .map(nvtx::Shared::flush);
        let cost_ns = clock::monotonic() - started_ns;
        WAITS_PAID_UNTIL_NS.fetch_max(started_ns, Relaxed);
        WAITS_PAID_UNTIL_NS.fetch_add(cost_ns * WAIT_SHARE, Relaxed);
    }

    /// Unfinished work comes with no times, and never comes again.
    pub fn flush_everything(&self) {
        self.buffers.keep_returned(|| self.flush(FLUSH_FORCED));
    }

    pub fn flush(&self, flags: u32) {
        let (api, mut dropped) = (&self.client.api, 0);
        // SAFETY: `dropped` is writable, and a null context means all of them.
        let (flushed, counted) = unsafe {
            let flushed = (api.flush_all)(flags);
            (flushed, (api.dropped_records)(null_mut(), 0, &mut dropped))
        };
        if flushed != SUCCESS {
            // Full buffers still come, so tracing goes on.
            let error = api.describe(flushed);
            status::lock().note(&format!(
                "records may be late or missing: cuptiActivityFlushAll gave {error}"
            ));
        }
        if counted == SUCCESS {
            losses::count(DropReason::Cupti, dropped as u64);
        }
    }
}
