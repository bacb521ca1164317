//! One stay in CUPTI: subscribe, enable each kind of record once, and in the end detach.
//!
//! Nothing is switched under a running call, since that corrupts CUPTI's heap.
//! And only `cuptiFinalize` removes what CUPTI costs each launch once it has made records.

mod activity;
mod buffers;
mod callbacks;
mod correlation;
mod ending;
mod finalizer;
mod flushing;
mod graphs;
mod pace;
mod replayers;
mod shared;
pub mod traced_graphs;
mod window;

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use cupti_sys::cupti::{self as result, SUCCESS};
use cupti_sys::{activity as kind, callback};
use gpufl_abi::control::Tracing;

pub use self::flushing::EXACT_FLUSH_NS;
pub use self::replayers::excuse_this_thread;
use self::shared::Shared;
pub use self::window::{LEAST_WEIGHT, Window};
use crate::clock::{self, MILLISECOND};
use crate::cupti::{self, Client};
use crate::gate::ENTRY_HOLD_NS;
use crate::governor::Usage;
use crate::guest::{self, Setting};
use crate::{channel, control, driver, process};

const RESOURCE_CALLBACKS: [u32; 6] = [
    callback::CONTEXT_CREATED,
    callback::CONTEXT_DESTROYED,
    callback::NODE_CREATED,
    callback::NODE_CLONED,
    callback::NODE_UPDATED,
    callback::NODE_DESTROYED,
];

/// The kinds that tracing goes on without, and what is then missing.
///
/// Copies between GPUs come with the others. If their own kind is enabled too, a graph that was first replayed
/// after a copy faults on the GPU once CUPTI 13.0 has been finalized.
const TRANSFER_KINDS: [(u32, &str); 2] = [
    (kind::KIND_MEMCPY, "copies"),
    (kind::KIND_MEMSET, "memsets"),
];

/// How long to wait for the calls that are under way, where a later try can follow.
const SHORT_WAIT_NS: u64 = 40 * MILLISECOND;

/// Why tracing did not start.
pub struct Failure {
    pub state: Tracing,
    pub detail: String,
}

impl Failure {
    fn of_cupti(client: &Client, error: &str) -> Self {
        let advice = cupti::install_advice(driver::version().map(|version| version / 1000));
        Self {
            state: Tracing::Failed,
            detail: format!("{}: {error}. {advice}", client.title),
        }
    }
}

/// Dropping it undoes it. Only [`Session::try_to_end`] also detaches CUPTI.
pub struct Session {
    shared: Arc<Shared>,
    /// The subscriber's handle.
    subscriber: usize,
    kinds: Vec<u32>,
    /// Whether a try to end has left the records off.
    is_interrupted: bool,
    /// Since when the work that was queued has been awaited, in order to end.
    draining_since_ns: Option<u64>,
    /// No hold is tried before this time.
    next_hold_ns: u64,
    failed_holds: u32,
    /// How often a graph was at risk, or a thread that replays graphs could not be held.
    misses: u32,
    /// Whether the job made no call during the last wait for such a thread.
    is_resting: bool,
    /// How long the job may have been stopped so far.
    stall_ns: u64,
    usage_since_ns: u64,
}

impl Session {
    /// Subscribes, so that calls can be counted. With no window, the session is exact.
    pub fn open(client: &'static Client, window: Option<Window>) -> Result<Self, Failure> {
        let (started_ns, mut handle) = (clock::monotonic(), null_mut());
        crate::routes::prepare();
        crate::autograd::find();
        // SAFETY: `handle` is writable, and the callback stays mapped.
        match unsafe { (client.api.subscribe)(&mut handle, Some(callbacks::callback), null_mut()) }
        {
            // CUPTI has had two codes for this.
            result::MULTIPLE_SUBSCRIBERS | result::MAX_LIMIT_REACHED => {
                return Err(Failure {
                    state: Tracing::Conflict,
                    detail: format!(
                        "another tool has subscribed to {}, which takes only one. Run the program \
                         without the other profiler",
                        client.title
                    ),
                });
            }
            other => check(client, "cuptiSubscribe", other)?,
        }
        let mut session = Self {
            shared: Arc::new(Shared::new(client, window)),
            subscriber: handle.expose_provenance(),
            kinds: Vec::new(),
            is_interrupted: false,
            draining_since_ns: None,
            next_hold_ns: 0,
            failed_holds: 0,
            misses: 0,
            is_resting: false,
            stall_ns: 0,
            usage_since_ns: started_ns,
        };
        shared::set_current(Some(session.shared.clone()));
        process::debug(format_args!("session opened"));
        session.enable_callbacks()?;
        session.stall_ns = clock::monotonic() - started_ns;
        Ok(session)
    }

    fn handle(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.subscriber)
    }

    fn enable_callbacks(&self) -> Result<(), Failure> {
        let client = self.shared.client;
        // SAFETY: the handle is our live subscription.
        let enable =
            |domain, id| unsafe { (client.api.enable_callback)(1, self.handle(), domain, id) };
        // Older versions have no such domain.
        enable(callback::DOMAIN_STATE, callback::FATAL_ERROR);
        let resources = RESOURCE_CALLBACKS.map(|id| (callback::DOMAIN_RESOURCE, id, ""));
        let function = |&(name, id)| (callback::DOMAIN_DRIVER, id, name);
        // The end of a capture must be seen once any of its launches can be.
        let captures = callback::CAPTURE_CALLBACKS.iter().map(function);
        let functions = (callback::DRIVER_CALLBACKS.iter())
            .chain(callback::LIFECYCLE_CALLBACKS)
            .map(function);
        let idle_call = (callback::DOMAIN_DRIVER, callback::DEVICE_GET_COUNT, "");
        for (domain, id, name) in captures
            .chain(resources)
            .chain(functions)
            .chain([idle_call])
        {
            match enable(domain, id) {
                // The id is newer than this CUPTI.
                result::INVALID_PARAMETER if name != "cuLaunchKernel" => {}
                other => check(client, "cuptiEnableCallback", other)?,
            }
        }
        Ok(())
    }

    /// The session began in `cuInit`, so no capture can be older than it.
    pub fn note_no_earlier_calls(&self) {
        self.shared.is_silent.store(false, SeqCst);
    }

    /// See [`Shared::is_silent`].
    pub fn is_silent(&self) -> bool {
        self.shared.is_silent.load(SeqCst)
    }

    /// See [`Gate::submitted`](crate::gate::Gate::submitted).
    pub fn submitted(&self) -> Option<u64> {
        self.shared.gate.submitted()
    }

    pub fn window(&self) -> Option<&Window> {
        self.shared.window.as_ref()
    }

    pub fn has_activity(&self) -> bool {
        !self.kinds.is_empty()
    }

    /// Has CUPTI make records, and describes the tracing. It gives `None` during a long call or a capture.
    pub fn enable_activity(&mut self) -> Result<Option<String>, Failure> {
        let shared = self.shared.clone();
        let hold = || shared.gate.hold_entries(SHORT_WAIT_NS);
        let hold = (!shared.gate.is_capturing()).then(hold).flatten();
        let Some(_hold) = hold.filter(|_| !shared.gate.is_capturing()) else {
            self.stall_ns += ENTRY_HOLD_NS;
            return Ok(None);
        };
        let (client, started_ns) = (shared.client, clock::monotonic());
        let (api, mut detail) = (&client.api, client.title.clone());
        if !client.align_clock() {
            detail += "; CUPTI's clock is not the wall clock, so times may be wrong";
        }
        // With eBPF, the agent probes that call.
        if client.may_miss_waits && channel::current().is_some() {
            detail += "; if the program is built with CUDA 13, its waits in cudaDeviceSynchronize are \
                       missing. Run `pip install nvidia-cuda-cupti` in its environment";
        }
        share_buffers(client)?;
        // SAFETY: the callbacks stay mapped.
        let registered =
            unsafe { (api.register_buffers)(activity::requested, activity::completed) };
        check(client, "cuptiActivityRegisterCallbacks", registered)?;
        // `KERNEL` serializes the GPU, and must not be on with the other kind. But without it, every
        // SASS metric is zero.
        let kernels = match control::patches_kernels() {
            true => kind::KIND_KERNEL,
            false => kind::KIND_CONCURRENT_KERNEL,
        };
        check(
            client,
            "cuptiActivityEnable",
            api.set_activity(kernels, true),
        )?;
        self.kinds.push(kernels);
        shared.quiet_cuptis_thread(true);
        for (kind, what) in TRANSFER_KINDS {
            match api.set_activity(kind, true) {
                SUCCESS => self.kinds.push(kind),
                other => {
                    let error = api.describe(other);
                    detail += &format!("; {what} are missing: cuptiActivityEnable gave {error}");
                }
            }
        }
        shared.has_activity.store(true, SeqCst);
        self.is_interrupted = false;
        cupti::set_attached(true);
        self.usage_since_ns = clock::monotonic();
        self.stall_ns += self.usage_since_ns - started_ns;
        Ok(Some(detail))
    }

    /// Starts, drives or stops the engine that is asked for.
    pub fn follow_engine(&self) {
        let Shared { engines, gate, .. } = &*self.shared;
        let no_flushes = self.shared.flushers.write();
        engines.follow(self.shared.client, self.handle(), gate);
        drop(no_flushes);
        engines.poll(gate);
    }

    /// Whether an engine has been asked for, and does not run yet.
    pub fn is_engine_starting(&self) -> bool {
        self.shared.engines.is_starting()
    }

    /// What tracing has done since the last such question.
    pub fn take_usage(&mut self) -> Usage {
        let now_ns = clock::monotonic();
        Usage {
            elapsed_ns: now_ns - std::mem::replace(&mut self.usage_since_ns, now_ns),
            call_ns: self.shared.call_ns.swap(0, SeqCst),
            records: self.shared.records.swap(0, SeqCst),
        }
    }

    pub fn stall_ns(&self) -> u64 {
        self.stall_ns
    }

    /// Why CUPTI has shut itself down, if it has. The session can then be dropped.
    pub fn fatal_failure(&self) -> Option<Failure> {
        let error = format!(
            "CUPTI shut itself down after {}",
            self.shared.fatal_error.get()?
        );
        Some(Failure::of_cupti(self.shared.client, &error))
    }

    pub fn flush_period_ns(&self) -> u64 {
        self.shared.flush_period_ns()
    }

    pub fn is_crowded(&self) -> bool {
        self.shared.buffers.are_crowded()
    }

    /// Collects finished work. Unfinished work waits, unless it holds back too many buffers. It returns
    /// whether it could: with an engine on, that takes a moment between launches.
    pub fn flush(&self, is_urgent: bool) -> bool {
        let Shared { engines, gate, .. } = &*self.shared;
        let flush = || {
            self.shared.flush(0);
            if self.is_crowded() {
                self.shared.flush_everything();
            }
        };
        !self.has_activity() || engines.between_launches(gate, is_urgent, flush).is_some()
    }

    pub fn collect_from_engines(&self) {
        self.shared.engines.collect(&self.shared.gate);
    }

    /// Sends the rest, as the process exits. CUPTI stays: leaving would wait for the GPU, and gain nothing.
    pub fn finish(self, is_cuinit_over: bool) {
        let Shared { engines, gate, .. } = &*self.shared;
        // Submitted work also shows that `cuInit` is over. With no work, there are no records to send.
        let may_call_cupti = is_cuinit_over || gate.submitted() != Some(0);
        if may_call_cupti && self.has_activity() && self.shared.fatal_error.get().is_none() {
            engines.between_launches(gate, true, || self.shared.flush_everything());
            engines.finish(gate);
        }
        // Dropping it would stop CUPTI's records and unsubscribe, so it is leaked.
        crate::sanitizer::ignore(Box::into_raw(Box::new(self)));
    }
}

/// From CUDA 13 each thread fills a buffer of its own, with no lock. A flush can then free that buffer
/// under a launch, and so crash the job. A buffer that all threads share has a lock.
fn share_buffers(client: &'static Client) -> Result<(), Failure> {
    if !client.api.has_per_thread_buffers() {
        return Ok(());
    }
    let undo = Arc::new(|| client.api.set_per_thread_buffers(true));
    guest::with_guest(|it| it.remember_default(Setting::Attribute(kind::PER_THREAD_BUFFERS), undo));
    let result = client.api.set_per_thread_buffers(false);
    check(client, "cuptiActivitySetAttribute", result)
}

fn check(client: &Client, function: &str, result: u32) -> Result<(), Failure> {
    if result == SUCCESS {
        return Ok(());
    }
    let error = format!("{function} gave {}", client.api.describe(result));
    let mut failure = Failure::of_cupti(client, &error);
    if result == result::INSUFFICIENT_PRIVILEGES {
        failure.detail = format!(
            "{}: {error}. Load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0",
            client.title
        );
    }
    Err(failure)
}
