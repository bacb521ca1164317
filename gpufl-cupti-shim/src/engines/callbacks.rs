//! What engines do in CUPTI's callbacks: follow contexts, modules, captures and launches.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cupti_sys::callback::{self, API_ENTER, ApiData, DOMAIN_DRIVER, DOMAIN_RESOURCE, ResourceData};
use cupti_sys::cupti::{INVALID_PARAMETER, SUCCESS};
use cupti_sys::engines::common::{self as sys, LaunchExParams, LaunchParams};
use gpufl_abi::engine::Engine as Kind;

use super::lull::{self, Lull};
use super::tools::{Outcome, Tools};
use super::{HAS_KERNELS, Launch, RUNNER, RUNNING, Runner, cubins};
use crate::cupti::routes::{self, Role};
use crate::{guard, nvtx};

const BEGIN_CAPTURE: [u32; 6] = [
    sys::BEGIN_CAPTURE,
    sys::BEGIN_CAPTURE_PTSZ,
    sys::BEGIN_CAPTURE_V2,
    sys::BEGIN_CAPTURE_V2_PTSZ,
    sys::CAPTURE_TO_GRAPH,
    sys::CAPTURE_TO_GRAPH_PTSZ,
];
const END_CAPTURE: [u32; 2] = [sys::END_CAPTURE, sys::END_CAPTURE_PTSZ];
const RESOURCES: [u32; 3] = [sys::CONTEXT_DESTROYED, sys::MODULE_LOADED, sys::MODULE_USED];

/// How many streams are being captured. An engine may wait for the GPU, which would break them.
static CAPTURES: AtomicU32 = AtomicU32::new(0);
/// It rises whenever a context's handle may have come to mean something else.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The lock, and the index of the engine that is in a launch.
type Held = ManuallyDrop<(MutexGuard<'static, Option<Runner>>, usize)>;

thread_local! {
    /// Held from a launch's entry to its exit, since CUPTI can deadlock on two at once.
    static LAUNCHING: Cell<Option<Held>> = const { Cell::new(None) };
    /// The generation and the context in which this thread last saw that sampling was set up.
    static SAMPLED: Cell<(u32, usize)> = const { Cell::new((0, 0)) };
    /// Whether this thread's launch made a graph node: a capture may be older than the engine.
    static MADE_NODE: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn enable(tools: &Tools, subscriber: *mut c_void) -> Outcome {
    CAPTURES.store(0, Relaxed);
    look_again();
    let captures = BEGIN_CAPTURE
        .into_iter()
        .chain(END_CAPTURE)
        .map(|id| (DOMAIN_DRIVER, id));
    for (domain, id) in captures.chain(RESOURCES.map(|id| (DOMAIN_RESOURCE, id))) {
        // SAFETY: the handle is our live subscription.
        match unsafe { (tools.client.api.enable_callback)(1, subscriber, domain, id) } {
            // The id is newer than this CUPTI.
            INVALID_PARAMETER => {}
            result => tools.check("cuptiEnableCallback", result)?,
        }
    }
    Ok(())
}

/// Has each thread check at its next launch that its context is sampled.
pub(super) fn look_again() {
    GENERATION.fetch_add(1, Relaxed);
}

pub(super) fn is_capturing() -> bool {
    CAPTURES.load(Relaxed) != 0
}

fn is_sampling() -> bool {
    RUNNING.load(Relaxed) == Kind::PcSampling as u32
}

/// Takes a callback, before tracing does. It must see the exit of each launch whose entry it saw.
///
/// # Safety
/// `data` must be what CUPTI documents for the domain and id.
#[inline(never)]
pub unsafe fn on_callback(domain: u32, id: u32, data: *const c_void) {
    // SAFETY: by the caller's promise.
    unsafe {
        match domain {
            DOMAIN_DRIVER => on_api(id, &*data.cast()),
            DOMAIN_RESOURCE => on_resource(id, &*data.cast()),
            _ => {}
        }
    }
}

/// # Safety
/// `data` must belong to the resource callback `id`.
unsafe fn on_resource(id: u32, data: &ResourceData) {
    let with_runner = |work: &dyn Fn(&mut Runner)| {
        if let Some(Some(runner)) = guard::lock_patiently(&RUNNER).as_deref_mut() {
            work(runner);
        }
    };
    match id {
        callback::NODE_CREATED => MADE_NODE.set(true),
        callback::CONTEXT_CREATED if is_sampling() => with_runner(&|runner| {
            if HAS_KERNELS.load(Relaxed) {
                runner.open(data.context);
            }
        }),
        sys::CONTEXT_DESTROYED => {
            look_again();
            with_runner(&|runner| {
                if let Some(index) = runner.position(data.context) {
                    runner.remove(index, |engine, tools| engine.close(tools));
                }
            });
        }
        sys::MODULE_LOADED | sys::MODULE_USED if RUNNING.load(Relaxed) != Kind::Counters as u32 => {
            // SAFETY: for these ids the descriptor is a module, whose cubin lasts for the callback.
            unsafe {
                data.descriptor
                    .cast::<sys::Module>()
                    .as_ref()
                    .map(|module| cubins::note(module))
            };
        }
        _ => {}
    }
}

/// # Safety
/// `data` must describe a call of the function `id`.
unsafe fn on_api(id: u32, data: &ApiData) {
    let entering = data.site == API_ENTER;
    if routes::route(id).is_some_and(|route| matches!(route.role, Role::Work | Role::Copy { .. })) {
        if entering {
            lull::enter()
        } else {
            lull::leave()
        }
    }
    let leave_capture =
        || _ = CAPTURES.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    // SAFETY: the id says what the parameters are, and at exit `result` points to a `CUresult`.
    let function = unsafe {
        match id {
            sys::LAUNCH | sys::LAUNCH_PTSZ | sys::COOPERATIVE | sys::COOPERATIVE_PTSZ => data
                .params
                .cast::<LaunchParams>()
                .as_ref()
                .map(|params| params.function),
            sys::LAUNCH_EX | sys::LAUNCH_EX_PTSZ => data
                .params
                .cast::<LaunchExParams>()
                .as_ref()
                .map(|params| params.function),
            sys::GRAPH_LAUNCH | sys::GRAPH_LAUNCH_PTSZ => None,
            _ if BEGIN_CAPTURE.contains(&id) && entering => {
                let _no_engine_at_work = guard::lock_patiently(&RUNNER);
                CAPTURES.fetch_add(1, Relaxed);
                return;
            }
            _ if BEGIN_CAPTURE.contains(&id) && data.result.as_ref() != Some(&SUCCESS) => {
                return leave_capture();
            }
            _ if END_CAPTURE.contains(&id) && !entering => return leave_capture(),
            _ => return,
        }
    };
    match (is_sampling(), entering) {
        _ if data.context.is_null() => {}
        (true, true) => MADE_NODE.set(false),
        (true, false) => sample_in(data.context),
        // SAFETY: the handle is the one that the program is about to launch.
        (false, true) => unsafe { before_launch(function, data) },
        (false, false) => after_launch(),
    }
}

/// Sets sampling up in a context that is older than the engine. If other threads are launching, or
/// kernels' records are off, a later launch tries again.
fn sample_in(context: *mut c_void) {
    let here = (GENERATION.load(Relaxed), context.addr());
    if SAMPLED.get() != here
        && !MADE_NODE.get()
        && let Ok(Some(runner)) = RUNNER.try_lock().as_deref_mut()
        && !is_capturing()
        && HAS_KERNELS.load(Relaxed)
    {
        if runner.position(context).is_none() {
            let Some(_lull) = Lull::find(0) else { return };
            runner.open(context);
        }
        SAMPLED.set(here);
    }
}

/// # Safety
/// `function` must be `None` for a graph, or else the handle that is being launched.
unsafe fn before_launch(function: Option<*mut c_void>, data: &ApiData) {
    // Should an exit not have come, this thread must not wait for itself.
    after_launch();
    // Another thread's kernel may be replayed for long. Past our patience, this one runs unmeasured.
    let Some(mut slot) = guard::lock_patiently(&RUNNER).filter(|_| !is_capturing()) else {
        return;
    };
    let Some(runner) = slot.as_mut() else { return };
    let index = runner.open(data.context);
    runner.with(index, |engine, tools| {
        // SAFETY: by the caller's promise.
        let kernel = function.map(|function| unsafe { tools.kernel_name(function) });
        let is_selected = !nvtx::outside_capture()
            && kernel.map_or(tools.filter.selects_all(), |name| {
                tools.filter.selects(name)
            });
        engine.before_launch(
            tools,
            &Launch {
                kernel,
                is_selected,
                correlation: data.correlation_id,
            },
        )
    });
    LAUNCHING.set(Some(ManuallyDrop::new((slot, index))));
}

fn after_launch() {
    if let Some((mut slot, index)) = LAUNCHING.take().map(ManuallyDrop::into_inner)
        && let Some(runner) = slot.as_mut()
    {
        runner.with(index, |engine, tools| engine.after_launch(tools));
    }
}
