//! Switching CUPTI on and off.
//!
//! Off means disabled and unsubscribed, and never `cuptiFinalize`: after that, the next replay of a
//! graph that was traced fails.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use cupti_sys::cupti::{self as result, SUCCESS, Version};
use cupti_sys::{activity, callback};
use gpufl_abi::batch::DropReason;
use gpufl_abi::control::Tracing;

use super::activity::skip_kernels_before;
use super::kinds::{IfBusy, Kinds, TRANSFER_KINDS};
use super::{Client, buffers, calls, graphs, install_advice, replays, switches};
use crate::{clock, control, driver, engines, losses, status};

const RESOURCE_CALLBACKS: [u32; 5] = [
    callback::CONTEXT_CREATED,
    callback::NODE_CREATED,
    callback::NODE_CLONED,
    callback::NODE_UPDATED,
    callback::NODE_DESTROYED,
];

/// How long work that is queued when tracing stops may take to finish, and so keep its times.
const DRAIN_NS: u64 = 250 * clock::MILLISECOND;
/// How long CUPTI stays on after a window, for that window's graphs to finish.
const COOLING_NS: u64 = clock::SECOND;
const RETRY: Duration = Duration::from_millis(2);
/// How long a thread that has just been called back gets to leave CUPTI.
const GRACE: Duration = Duration::from_millis(10);
/// A period of flushing that no recording reaches in practice.
const NEVER_MS: u32 = 24 * 60 * 60 * 1000;

static IS_ON: AtomicBool = AtomicBool::new(false);

/// Why tracing did not start.
pub struct Failure {
    pub state: Tracing,
    pub detail: String,
}

/// Whether to trace when another tool keeps the only subscription.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stacks {
    Required,
    IfPossible,
}

/// What the shim has switched on in CUPTI.
pub struct Session {
    client: &'static Client,
    /// The subscriber's handle.
    subscriber: Option<usize>,
    kinds: Kinds,
}

impl Session {
    pub fn new(client: &'static Client) -> Self {
        Self {
            client,
            subscriber: None,
            kinds: Kinds::new(client),
        }
    }

    /// Whether CUPTI may be making records for us.
    pub fn has_activity(&self) -> bool {
        !self.kinds.is_empty()
    }

    pub fn is_subscribed(&self) -> bool {
        self.subscriber.is_some()
    }

    /// Starts tracing, and describes it. After a failure the caller must stop the session.
    pub fn start(&mut self, stacks: Stacks) -> Result<String, Failure> {
        let api = &self.client.api;
        let mut detail = self.client.title.clone();
        calls::prepare();
        let mut handle = null_mut();
        // SAFETY: `handle` is writable, and the callback stays mapped.
        match unsafe { (api.subscribe)(&mut handle, Some(calls::callback), null_mut()) } {
            SUCCESS => self.subscriber = Some(handle.expose_provenance()),
            result::MULTIPLE_SUBSCRIBERS if stacks == Stacks::IfPossible => {
                detail += "; another profiler keeps CUPTI's callbacks, so kernels have no stacks, and \
                           copies and memsets are missing";
            }
            // CUPTI has had two codes for this.
            result::MULTIPLE_SUBSCRIBERS | result::MAX_LIMIT_REACHED => {
                return Err(Failure {
                    state: Tracing::Conflict,
                    detail: format!(
                        "another tool has subscribed to {detail}, which takes only one. Run the \
                         program without the other profiler"
                    ),
                });
            }
            other => self.check("cuptiSubscribe", other)?,
        }
        // Callbacks go first, so that no record comes from a launch that was not seen.
        if self.is_subscribed() {
            self.enable_callbacks(handle)?;
        }
        skip_kernels_before(if self.has_activity() { clock::now() } else { 0 });
        if !self.align_clock() {
            detail += "; CUPTI's clock is not the wall clock, so times may be wrong";
        }
        // SAFETY: the callbacks stay mapped.
        let registered = unsafe { (api.register_buffers)(buffers::requested, buffers::completed) };
        self.check("cuptiActivityRegisterCallbacks", registered)?;
        // `KERNEL` serializes the GPU, and must not be on with the other kind. But without it, every
        // SASS metric is zero.
        let enabled = self.kinds.add(match control::patches_kernels() {
            true => activity::KIND_KERNEL,
            false => activity::KIND_CONCURRENT_KERNEL,
        });
        self.check("cuptiActivityEnable", enabled)?;
        if let Some(set_period) = api.flush_period.filter(|_| control::patches_kernels()) {
            // CUPTI's own thread must not collect records while a patched kernel is being launched.
            // SAFETY: the call takes no pointer.
            unsafe { set_period(NEVER_MS) };
        }
        // With no callbacks to show the calls that are under way, these could not be disabled safely.
        let is_subscribed = self.is_subscribed();
        for (kind, what) in TRANSFER_KINDS.into_iter().filter(|_| is_subscribed) {
            let enabled = self.kinds.add(kind);
            if enabled != SUCCESS {
                let error = api.describe(enabled);
                detail += &format!("; {what} are missing: cuptiActivityEnable gave {error}");
            }
        }
        engines::offer_kernels();
        self.follow_engine();
        IS_ON.store(true, Relaxed);
        Ok(detail)
    }

    /// Starts or stops the engine that is asked for. Engines need the callbacks.
    pub fn follow_engine(&self) {
        if let Some(handle) = self.subscriber {
            engines::follow(self.client, std::ptr::with_exposed_provenance_mut(handle));
        }
    }

    fn enable_callbacks(&self, handle: *mut c_void) -> Result<(), Failure> {
        // SAFETY: the handle is our live subscription.
        let enable =
            |domain, id| unsafe { (self.client.api.enable_callback)(1, handle, domain, id) };
        // Older versions have no such domain.
        enable(callback::DOMAIN_STATE, callback::FATAL_ERROR);
        let resources = RESOURCE_CALLBACKS.map(|id| (callback::DOMAIN_RESOURCE, id, ""));
        let functions = (callback::DRIVER_CALLBACKS.iter())
            .map(|&(name, id)| (callback::DOMAIN_DRIVER, id, name));
        for (domain, id, name) in resources.into_iter().chain(functions) {
            match enable(domain, id) {
                // The id is newer than this CUPTI.
                result::INVALID_PARAMETER if name != "cuLaunchKernel" => {}
                other => self.check("cuptiEnableCallback", other)?,
            }
        }
        Ok(())
    }

    /// Makes CUPTI's times those of the batch clock, and says whether they are.
    ///
    /// A timestamp callback has given zero times from CUDA 12.6 to 13.0. So up to there it is used
    /// only when the clocks differ, as they do once `torch.profiler` has switched CUPTI to the TSC.
    fn align_clock(&self) -> bool {
        let api = &self.client.api;
        let (earliest, mut time) = (clock::now() - clock::MILLISECOND, 0);
        // SAFETY: `time` is writable.
        let is_known = unsafe { (api.get_timestamp)(&mut time) } == SUCCESS;
        let agrees = !is_known || (earliest..clock::now() + clock::MILLISECOND).contains(&time);
        if agrees && self.client.version < Version::V13_1 {
            return true;
        }
        // SAFETY: the callback stays mapped.
        let registered = api
            .register_timestamp
            .map(|register| unsafe { register(clock::now) });
        agrees || registered == Some(SUCCESS)
    }

    fn check(&self, function: &str, result: u32) -> Result<(), Failure> {
        if result == SUCCESS {
            return Ok(());
        }
        let error = format!("{function} gave {}", self.client.api.describe(result));
        let mut failure = self.failure(&error);
        if result == result::INSUFFICIENT_PRIVILEGES {
            failure.detail = format!(
                "{}: {error}. Load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0",
                self.client.title
            );
        }
        Err(failure)
    }

    pub fn failure(&self, error: &str) -> Failure {
        let advice = install_advice(driver::version().map(|version| version / 1000));
        Failure {
            state: Tracing::Failed,
            detail: format!("{}: {error}. {advice}", self.client.title),
        }
    }

    /// Collects finished work. Unfinished work waits, unless it holds back too many buffers.
    pub fn flush(&self) {
        self.flush_with(0);
        if self.is_crowded() {
            self.flush_everything();
        }
    }

    pub fn is_crowded(&self) -> bool {
        buffers::are_crowded()
    }

    /// Collects everything. Unfinished work comes with no times, and never comes again.
    pub fn flush_everything(&self) {
        buffers::keep_returned(|| self.flush_with(activity::FLUSH_FORCED));
    }

    fn flush_with(&self, flags: u32) {
        let api = &self.client.api;
        let mut dropped = 0;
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

    /// Whether activity can go off under a running job. See [`Self::rest`].
    pub fn can_switch(&self) -> bool {
        self.client.version >= Version::V13_0_1
    }

    /// Waits for the records of the graphs that were reported. Once tracing is off, later replays
    /// would overwrite their times.
    pub fn cool_down(&self) {
        // A graph's first launch takes milliseconds, and can outlast the rest of its window.
        if replays::take_traced(COOLING_NS) {
            self.collect_all(COOLING_NS);
        }
    }

    /// Turns the records on or off, and leaves the callbacks as they are. Returns how long that may have
    /// held the job up, or `None` if it could not be done now.
    pub fn switch(&mut self, on: bool) -> Option<u64> {
        let took_ns = match on {
            true if self.kinds.are_all_on() => Some(0),
            false if !engines::release_kernels() => None,
            _ => engines::when_safe(true, || self.kinds.switch(on)),
        };
        let are_on = self.kinds.are_kernels_on();
        if are_on {
            engines::offer_kernels();
        }
        took_ns.filter(|_| are_on == on)
    }

    /// Stops because nobody listens, and says whether it could. Disabling kernel activity could
    /// deadlock before CUDA 13.0 update 1, so there it stays on, and its records are thrown away.
    pub fn rest(&mut self) -> bool {
        let kept = (!self.can_switch()).then_some(activity::KIND_CONCURRENT_KERNEL);
        let has_stopped = self.disable(kept, IfBusy::Wait);
        if has_stopped {
            skip_kernels_before(u64::MAX);
        }
        has_stopped
    }

    /// Stops, leaves nothing of ours in CUPTI for the next tool to meet, and says whether it could.
    pub fn stop(&mut self, if_busy: IfBusy) -> bool {
        self.disable(None, if_busy)
    }

    fn disable(&mut self, kept: Option<u32>, if_busy: IfBusy) -> bool {
        engines::stop();
        let Some(had_activity) = self.kinds.remove(kept, if_busy) else {
            return false;
        };
        IS_ON.store(false, Relaxed);
        let api = &self.client.api;
        let subscriber = (self.subscriber.take()).map(std::ptr::with_exposed_provenance_mut);
        // The callbacks go off first, so that a forced flush or the unsubscription meets no launch that
        // is still using its record or its callback.
        if let Some(handle) = subscriber {
            // SAFETY: the handle is our live subscription.
            unsafe { (api.enable_all_callbacks)(0, handle) };
            std::thread::sleep(GRACE);
        }
        if had_activity && !self.collect_all(DRAIN_NS) {
            self.flush_everything();
        }
        if let Some(handle) = subscriber {
            // SAFETY: the handle is our live subscription, and is not used again.
            unsafe { (api.unsubscribe)(handle) };
            graphs::forget();
            switches::forget_replays();
        }
        true
    }

    /// Flushes until the records of all that was launched so far have come, and says whether they did.
    fn collect_all(&self, patience_ns: u64) -> bool {
        let started = clock::monotonic();
        loop {
            engines::when_safe(false, || self.flush_with(0));
            if !buffers::are_lent_since(started) {
                return true;
            }
            if clock::monotonic() - started >= patience_ns {
                return false;
            }
            // Each flush closes a buffer, so a long wait has fewer.
            let waited = Duration::from_nanos(clock::monotonic() - started);
            std::thread::sleep(RETRY.max(waited / 4));
        }
    }
}

/// The id under which records name a stream, while tracing.
///
/// # Safety
/// `stream` must be null or a live stream.
pub unsafe fn stream_id(stream: *mut c_void) -> Option<u32> {
    let client = super::client().filter(|_| IS_ON.load(Relaxed))?;
    let mut id = 0;
    // SAFETY: by the caller's promise. A null context means the stream's own.
    (unsafe { client.api.get_stream_id?(null_mut(), stream, 0, &mut id) } == SUCCESS).then_some(id)
}

/// A forked child must not call its parent's CUPTI.
pub fn disown() {
    engines::abandon();
    IS_ON.store(false, Relaxed);
}
