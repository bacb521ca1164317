//! CUPTI's callback: turns the program's driver calls into `Call` probes.
//!
//! A launch takes no lock and allocates nothing here, and is two frames from the probe.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cupti_sys::callback::{self as sys, ApiData, GraphData, ResourceData, StateData};
use cupti_sys::driver::{AllocParams, CopyParams, FreeParams, PitchParams, SUCCESS};
use gpufl_abi::api::{APIS, UNNAMED};
use gpufl_abi::batch::Memory;
use gpufl_abi::call::{Call, Kind, flags};

use super::replays::{self, Replay};
use super::routes::{self, Blocks, Role, Route};
use super::{Client, graphs, switches};
use crate::governor::gate::{self, Verdict};
use crate::governor::meter;
use crate::traffic::{Pass, TRANSFERS};
use crate::{clock, control, driver, engines, guard, nvtx, stacks};

/// The most pageable bytes that the driver takes for the GPU without making the thread wait.
const STAGED_BYTES: u64 = 64 * 1024;

/// The outermost followed call that a thread is in.
#[derive(Clone, Copy)]
struct Active {
    route: &'static Route,
    /// A call that outlives its subscription never shows its exit, so each one has its own number.
    subscription: u32,
    /// How many calls it has made that have not returned.
    nested: u32,
    start_ns: u64,
    /// Whether it made a graph node, and so ran nothing.
    captured: bool,
    replay: Option<Replay>,
    transfer: Option<Pass>,
}

thread_local! {
    static ACTIVE: Cell<Option<Active>> = const { Cell::new(None) };
}

static SUBSCRIPTION: AtomicU32 = AtomicU32::new(0);
static FATAL: Mutex<Option<String>> = Mutex::new(None);

/// Gets ready for a new subscription.
pub(super) fn prepare() {
    routes::prepare();
    SUBSCRIPTION.fetch_add(1, Relaxed);
    replays::reset();
    TRANSFERS.reset();
}

/// What CUPTI said as it shut itself down, if it has.
pub fn fatal_error() -> Option<String> {
    guard::lock(&FATAL).clone()
}

#[inline(always)]
fn active() -> Option<Active> {
    ACTIVE
        .get()
        .filter(|call| call.subscription == SUBSCRIPTION.load(Relaxed))
}

/// # Safety
/// `data` must be null, or what CUPTI documents for the domain and id.
pub(super) unsafe extern "C" fn callback(
    _: *mut c_void,
    domain: u32,
    id: u32,
    data: *const c_void,
) {
    if data.is_null() {
        return;
    }
    // SAFETY: by the caller's promise.
    guard::catch(|| unsafe {
        if engines::is_on() {
            engines::on_callback(domain, id, data);
        }
        match domain {
            sys::DOMAIN_DRIVER => on_api(id, &*data.cast()),
            sys::DOMAIN_RESOURCE => on_resource(id, &*data.cast()),
            sys::DOMAIN_STATE if id == sys::FATAL_ERROR => on_fatal(&*data.cast()),
            _ => {}
        }
    });
}

/// # Safety
/// `data` must describe a call of the function `id`.
#[inline(always)]
unsafe fn on_api(id: u32, data: &ApiData) {
    let Some(route) = routes::route(id) else {
        return;
    };
    match (data.site == sys::API_ENTER, active()) {
        (true, None) => {
            let transfer = route.may_transfer().then(|| TRANSFERS.enter());
            if matches!(route.role, Role::Graph(_)) {
                graphs::begin();
            }
            let is_traced = || {
                if gate::is_engaged() {
                    // SAFETY: by the caller's promise.
                    unsafe { pass_gate(route, data) };
                }
                gate::verdict(data.correlation_id) != Verdict::Skipped
            };
            let replay = if route.kind == Kind::GraphLaunch {
                let replay = Replay::begin(is_traced);
                switches::note_replay(data.correlation_id);
                Some(replay)
            } else {
                is_traced();
                None
            };
            ACTIVE.set(Some(Active {
                route,
                subscription: SUBSCRIPTION.load(Relaxed),
                nested: 0,
                start_ns: clock::monotonic(),
                captured: false,
                replay,
                transfer,
            }));
        }
        (true, Some(outer)) => ACTIVE.set(Some(Active {
            nested: outer.nested + 1,
            ..outer
        })),
        (false, Some(outer)) if outer.nested != 0 => ACTIVE.set(Some(Active {
            nested: outer.nested - 1,
            ..outer
        })),
        (false, Some(call)) => {
            ACTIVE.set(None);
            if let Some(replay) = call.replay {
                replay.end();
            }
            if let Some(pass) = call.transfer {
                TRANSFERS.leave(pass);
            }
            // SAFETY: at exit, `result` points to the function's `CUresult`.
            let succeeded = unsafe { data.result.as_ref() } == Some(&SUCCESS);
            // A graph launch runs, whatever nodes the driver makes for its own ends.
            let ran = !call.captured || route.kind == Kind::GraphLaunch;
            if succeeded && ran && call.route.api == route.api {
                // SAFETY: the parameters are those of the routed function.
                unsafe { on_success(route, data, call.start_ns) };
            }
        }
        // The call began before the subscription.
        (false, None) => {}
    }
}

/// Allocations are never thinned, since a free needs its allocation, and nor is a graph's lineage.
///
/// # Safety
/// `data` must describe a call of the routed function.
#[inline(always)]
unsafe fn pass_gate(route: &Route, data: &ApiData) {
    let (id, params) = (data.correlation_id, data.params.cast::<u64>());
    match route.role {
        Role::Wait => meter::note_wait(false),
        Role::Copy {
            blocks: Blocks::Always,
            ..
        } => meter::note_wait(true),
        Role::Work | Role::Copy { .. } => {}
        _ => return gate::exempt(id),
    }
    let (is_kernel, is_graph) = (route.kind == Kind::Launch, route.kind == Kind::GraphLaunch);
    let index = usize::from(APIS[usize::from(route.api)].name == "cuLaunchKernelEx");
    // SAFETY: a launch's first parameter is what it launches, or else a configuration and then that.
    let handle =
        ((is_kernel || is_graph) && !params.is_null()).then(|| unsafe { *params.add(index) });
    gate::enter(id, handle.unwrap_or(0), is_kernel);
}

/// # Safety
/// `data` must describe a successful call of the routed function.
#[inline(always)]
unsafe fn on_success(route: &Route, data: &ApiData, start_ns: u64) {
    let weight = match gate::verdict(data.correlation_id) {
        Verdict::Traced(weight) => weight,
        Verdict::Stackless => return meter::note_return(data.correlation_id, clock::monotonic()),
        Verdict::Skipped => return,
    };
    let duration_ns = clock::monotonic().saturating_sub(start_ns);
    let details = match route.role {
        Role::Work => Some((0, [0; 3])),
        // SAFETY: by the caller's promise.
        role => unsafe { details(role, data.params) },
    };
    let Some((mut bits, mut args)) = details else {
        return;
    };
    if nvtx::outside_capture() {
        // The agent needs to hear only of calls whose records it must leave out.
        if !matches!(route.role, Role::Work | Role::Copy { .. }) {
            return;
        }
        bits = flags::OUTSIDE_CAPTURE | flags::NO_STACK;
    }
    if weight > 1 {
        args[0] = gate::window().into();
    }
    meter::note_return(data.correlation_id, start_ns + duration_ns);
    let call = Call {
        flags: bits,
        weight: if weight > 1 { weight.into() } else { 0 },
        api: route.api,
        correlation: data.correlation_id,
        ended_ns: (start_ns + duration_ns) as u32,
        duration_ns,
        ranges: nvtx::path_address(),
        args,
        ..new_call(route.kind)
    };
    match route.kind.has_stack_key() {
        true => stacks::report(call, start_ns + duration_ns),
        false => stacks::report_by_probe(call),
    }
    meter::note_probe(start_ns + duration_ns);
}

/// A call's flags and arguments, or `None` if it is not to be reported as a call.
///
/// # Safety
/// `params` must be null, or the parameters of a successful call that has this role.
#[inline(never)]
unsafe fn details(role: Role, params: *const c_void) -> Option<(u8, [u64; 3])> {
    let memory = |address: u64, bytes, memory: Memory| {
        (address != 0 && control::allocations_wanted())
            .then_some((0, [address, bytes, memory as u64]))
    };
    // SAFETY: the role says how the parameters begin, and the driver has written their outputs.
    unsafe {
        match role {
            Role::Work => Some((0, [0; 3])),
            Role::Wait => Some((flags::BLOCKING, [0; 3])),
            Role::Copy { blocks, is_linear } => {
                let copy = is_linear.then(|| params.cast::<CopyParams>().as_ref());
                Some((copy_flags(blocks, copy.flatten())?, [0; 3]))
            }
            Role::Alloc(kind) => {
                let params = params.cast::<AllocParams>().as_ref()?;
                memory(*params.address.as_ref()?, params.bytes, kind)
            }
            Role::AllocPitch => {
                let params = params.cast::<PitchParams>().as_ref()?;
                let bytes = params.pitch.as_ref()?.saturating_mul(params.height);
                memory(*params.address.as_ref()?, bytes, Memory::Device)
            }
            Role::Free(kind) => memory(params.cast::<FreeParams>().as_ref()?.address, 0, kind),
            Role::AddNode => None,
            Role::Graph(call) => {
                graphs::end(super::client()?, call, params);
                None
            }
        }
    }
}

/// `None` for an empty copy, which has no record to wait for.
fn copy_flags(blocks: Blocks, copy: Option<&CopyParams>) -> Option<u8> {
    if copy.is_some_and(|copy| copy.bytes == 0) {
        return None;
    }
    let blocked = match blocks {
        Blocks::Never => false,
        Blocks::Always => true,
        Blocks::OnPageable => copy.is_some_and(|copy| {
            driver::is_pageable(copy.destination)
                || (copy.bytes > STAGED_BYTES && driver::is_pageable(copy.source))
        }),
    };
    Some(if blocked { flags::BLOCKING } else { 0 })
}

#[inline(always)]
pub(super) fn new_call(kind: Kind) -> Call {
    Call {
        version: gpufl_abi::VERSION,
        kind: kind as u8,
        ..Call::default()
    }
}

/// # Safety
/// `data` must belong to the resource callback `id`.
#[inline(never)]
unsafe fn on_resource(id: u32, data: &ResourceData) {
    let Some(client) = super::client() else {
        return;
    };
    match id {
        sys::CONTEXT_CREATED => _ = driver::is_initialized(),
        sys::NODE_CREATED | sys::NODE_CLONED | sys::NODE_UPDATED | sys::NODE_DESTROYED => {
            // SAFETY: for these ids the descriptor is graph data, whose nodes are alive.
            unsafe {
                if let Some(graph) = data.descriptor.cast::<GraphData>().as_ref() {
                    on_node(client, id, graph);
                }
            }
        }
        _ => {}
    }
}

/// # Safety
/// `graph` must belong to the node callback `id`.
unsafe fn on_node(client: &Client, id: u32, graph: &GraphData) {
    let outer = active();
    // SAFETY: by the caller's promise.
    let event = unsafe { graphs::Event::read(client, id, graph) };
    match outer {
        Some(call) if matches!(call.route.role, Role::Graph(_)) => graphs::defer(event),
        Some(call) => {
            ACTIVE.set(Some(Active {
                captured: call.captured || id == sys::NODE_CREATED,
                ..call
            }));
            event.send(call.route.api);
        }
        None => event.send(UNNAMED),
    }
}

/// # Safety
/// The message must be null or a C string.
#[cold]
unsafe fn on_fatal(data: &StateData) {
    let Some(client) = super::client() else {
        return;
    };
    let mut error = client.api.describe(data.result);
    if !data.message.is_null() {
        // SAFETY: by the caller's promise.
        let message = unsafe { CStr::from_ptr(data.message) }.to_string_lossy();
        error = format!("{error}: {message:.300}");
    }
    *guard::lock(&FATAL) = Some(error);
}

#[cfg(test)]
mod tests;
