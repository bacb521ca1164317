//! CUPTI's callback: turns the program's driver calls into `Call` probes.
//!
//! Only a thread's first launches allocate here, and each is few frames from the probe.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use cupti_sys::callback::{self as sys, ApiData, GraphData, ResourceData, StateData};
use cupti_sys::driver::{
    self as result, AllocParams, CopyParams, ExecParams, FreeParams, PitchParams, SUCCESS,
};
use gpufl_abi::api::UNNAMED;
use gpufl_abi::batch::Memory;
use gpufl_abi::call::{AUTOGRAD_ARGUMENT, Call, Kind, flags};

use super::shared::{self, Shared};
use super::{graphs, replayers, traced_graphs};
use crate::gate::Ticket;
use crate::routes::{self, Blocks, GraphCall, Role, Route};
use crate::{autograd, capture_range, clock, control, driver, guard, guest, nvtx, process, stacks};

/// A call that takes longer than this is waiting for the GPU, and not for tracing.
const LONGEST_CALL_NS: u64 = 50_000;
/// The most pageable bytes that the driver takes for the GPU without making the thread wait.
const STAGED_BYTES: u64 = 64 * 1024;

/// The outermost followed call that a thread is in.
#[derive(Clone, Copy)]
struct Active {
    route: &'static Route,
    /// The number of its session. A call that outlives that never shows its exit.
    session: u64,
    ticket: Ticket,
    correlation: u32,
    /// Its weight, which is zero for an exact call, or `None` if it is not traced.
    weight: Option<u16>,
    /// How many calls it has made that have not returned.
    nested: u32,
    start_ns: u64,
    /// Whether it made a graph node, and so ran nothing.
    captured: bool,
}

thread_local! {
    static ACTIVE: Cell<Option<Active>> = const { Cell::new(None) };
    /// At this thread's last call: the session, the context, and how many contexts had been destroyed.
    static LAST: Cell<(u64, usize, u64)> = const { Cell::new((0, 0, 0)) };
}

#[inline(always)]
fn active(shared: &Shared) -> Option<Active> {
    ACTIVE.get().filter(|call| call.session == shared.number)
}

/// # Safety
/// `data` must be null, or what CUPTI documents for the domain and id.
pub unsafe extern "C" fn callback(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    // SAFETY: by the caller's promise.
    guard::catch(|| unsafe {
        // A forked child has copies of the holds, and no thread to end them.
        let is_usable = !data.is_null() && !process::is_disowned();
        let Some(shared) = is_usable.then(shared::current).flatten() else {
            return;
        };
        match domain {
            sys::DOMAIN_DRIVER => on_api(&shared, id, &*data.cast()),
            sys::DOMAIN_RESOURCE => on_resource(&shared, id, &*data.cast()),
            sys::DOMAIN_STATE if id == sys::FATAL_ERROR => on_fatal(&shared, &*data.cast()),
            _ => {}
        }
    });
}

/// # Safety
/// `data` must describe a call of the function `id`.
#[inline(always)]
unsafe fn on_api(shared: &Shared, id: u32, data: &ApiData) {
    let nest = |call, nested| ACTIVE.set(Some(Active { nested, ..call }));
    // SAFETY: by the caller's promise.
    unsafe {
        match (
            routes::route(id),
            data.site == sys::API_ENTER,
            active(shared),
        ) {
            // The shim itself retains contexts, as it looks for a moment to end.
            (Some(route), ..) if route.role == Role::Lifecycle && guest::is_bypassed() => {}
            (Some(route), true, None) => on_entry(shared, route, id, data),
            (Some(_), true, Some(outer)) => nest(outer, outer.nested + 1),
            (Some(_), false, Some(outer)) if outer.nested != 0 => nest(outer, outer.nested - 1),
            (Some(route), false, Some(call)) => {
                ACTIVE.set(None);
                // Even after a panic the call must leave the gate.
                guard::catch(|| on_exit(shared, route, call, data));
                replayers::note_exit();
                shared.gate.leave(call.ticket);
                if call.route.role == Role::Work && !call.captured {
                    shared.engines.sample_in(data.context, &shared.gate);
                }
                between_calls(shared);
            }
            // The call began before the session, or is not followed.
            (route, false, None) => {
                if route.is_some_and(|route| route.role == Role::EndCapture) {
                    end_capture(shared, data);
                }
                between_calls(shared);
            }
            (None, ..) => {}
        }
    }
}

/// The thread is inside no call that the session follows, so the session may end here.
#[inline(always)]
fn between_calls(shared: &Shared) {
    shared.gate.wait_at_exit();
    shared.finalizer.finalize_if_requested(&shared.gate, || {
        // SAFETY: this is the end of an exit callback.
        guest::bypass(|| unsafe { (shared.client.api.finalize)() })
            == Some(cupti_sys::cupti::SUCCESS)
    });
}

/// # Safety
/// `data` must describe a call of the function `id`.
#[inline(always)]
unsafe fn on_entry(shared: &Shared, route: &'static Route, id: u32, data: &ApiData) {
    let ticket = shared.gate.enter(route.role.submits_work());
    guard::catch(nvtx::refresh);
    let context = data.context.expose_provenance();
    let here = (
        shared.number,
        context,
        shared.destroyed_contexts.load(Relaxed),
    );
    let last = LAST.replace(here);
    if last != here {
        note_caller(shared, context, last.0 != shared.number);
    }
    let correlation = shared.correlations.of_call(data.correlation_id);
    match route.role {
        Role::Graph(_) => graphs::begin(),
        Role::BeginCapture => shared.engines.between_turns(|| shared.gate.begin_capture()),
        _ if route.is_replay => shared.has_seen_graphs.store(true, Relaxed),
        _ => {}
    }
    if shared.engines.is_on() {
        // SAFETY: by the caller's promise.
        guard::catch(|| unsafe {
            shared
                .engines
                .before_call(id, data, correlation, &shared.gate)
        });
    }
    let start_ns = clock::monotonic();
    replayers::note_entry(route, shared.number, start_ns);
    let weight = match &shared.window {
        _ if !route.role.is_reported() => None,
        Some(window) => window.admit(correlation, start_ns),
        None => shared.has_activity.load(SeqCst).then_some(0),
    };
    ACTIVE.set(Some(Active {
        route,
        session: shared.number,
        ticket,
        correlation,
        weight,
        nested: 0,
        start_ns,
        captured: false,
    }));
}

/// A session ends only once its contexts are idle, and if it can, with all its threads held.
#[cold]
fn note_caller(shared: &Shared, context: usize, is_new_thread: bool) {
    if is_new_thread {
        shared.gate.add_thread();
    }
    let contexts = guard::lock_with_timeout(&shared.contexts);
    if let Some(mut contexts) = contexts.filter(|it| context != 0 && !it.contains(&context)) {
        contexts.push(context);
    }
}

/// # Safety
/// `data` must describe a call of the routed function, which is returning.
#[inline(always)]
unsafe fn on_exit(shared: &Shared, route: &Route, call: Active, data: &ApiData) {
    shared.engines.after_call();
    // SAFETY: at exit, `result` points to the function's `CUresult`.
    let succeeded = unsafe { data.result.as_ref() } == Some(&SUCCESS);
    // A captured launch counts too, as its capture is known from then on.
    let reveals_capture_state = route.role.submits_work() || route.role == Role::Wait;
    // SAFETY: the parameters are those of the routed function.
    unsafe {
        if (route.is_replay || route.role == Role::UploadGraph)
            && succeeded
            && let Some(params) = data.params.cast::<ExecParams>().as_ref()
        {
            match route.is_replay && shared.has_activity.load(SeqCst) {
                true => traced_graphs::note_traced_replay(params.exec),
                false => traced_graphs::note_untraced_use(params.exec),
            }
        }
        match (call.route.role, call.weight) {
            (Role::EndCapture, _) => end_capture(shared, data),
            (Role::BeginCapture, _) if !succeeded => shared.gate.end_capture(),
            (Role::Graph(GraphCall::Update), _) if !succeeded => graphs::refused(data.params),
            _ if !succeeded || call.route.api != route.api => {}
            (Role::Graph(kind), _) => graphs::end(shared.client, kind, data.params),
            // A graph launch runs, whatever nodes the driver makes for its own ends.
            (role, _) if call.captured && role.is_reported() && route.kind != Kind::GraphLaunch => {
                shared.gate.note_captured_launch();
            }
            (_, Some(weight)) => report(shared, call, weight, data),
            (role, None) => {
                if let Some(window) = shared.window.as_ref().filter(|_| role.submits_work()) {
                    window.time_call(call.start_ns..clock::monotonic());
                }
            }
        }
    }
    if succeeded && reveals_capture_state {
        shared.is_silent.store(false, Relaxed);
    }
}

/// A capture that has failed ends too, unless the call itself was wrong.
///
/// # Safety
/// `data` must describe a call that is returning.
unsafe fn end_capture(shared: &Shared, data: &ApiData) {
    let refusals = [
        result::INVALID_VALUE,
        result::ILLEGAL_STATE,
        result::CAPTURE_UNMATCHED,
        result::CAPTURE_WRONG_THREAD,
    ];
    // SAFETY: at exit, `result` points to the function's `CUresult`.
    if unsafe { data.result.as_ref() }.is_none_or(|result| !refusals.contains(result)) {
        shared.gate.end_capture();
        shared.is_silent.store(false, Relaxed);
    }
}

/// # Safety
/// `data` must describe `active`, which has succeeded.
#[inline(always)]
unsafe fn report(shared: &Shared, active: Active, weight: u16, data: &ApiData) {
    let (route, ended_ns) = (active.route, clock::monotonic());
    let details = match route.role {
        Role::Work => Some((0, [0; 3])),
        // SAFETY: by the caller's promise.
        role => unsafe { details(role, data.params) },
    };
    let Some((mut bits, mut args)) = details else {
        return;
    };
    if capture_range::is_outside() {
        // The agent needs to hear only of calls whose records it must leave out.
        if !route.role.submits_work() {
            return;
        }
        bits = flags::OUTSIDE_CAPTURE | flags::NO_STACK;
    }
    if weight != 0 && !matches!(route.kind, Kind::Alloc | Kind::Free) {
        args[0] = shared
            .window
            .as_ref()
            .map_or(0, |window| window.number.into());
    }
    if route.role.submits_work() {
        args[AUTOGRAD_ARGUMENT] = autograd::position(args[0]);
    }
    let call = Call {
        flags: bits,
        weight,
        api: route.api,
        correlation: active.correlation,
        ended_ns: ended_ns as u32,
        duration_ns: ended_ns - active.start_ns,
        ranges: nvtx::path_address(),
        args,
        ..stacks::new_call(route.kind)
    };
    match route.kind.has_stack_key() {
        true => stacks::report(call, ended_ns),
        false => stacks::report_by_probe(call),
    }
    if call.flags & flags::BLOCKING != 0 {
        shared.flush_after_wait();
    }
    let in_driver_ns = match route.role {
        Role::Wait => 0,
        _ => call.duration_ns.min(LONGEST_CALL_NS),
    };
    (shared.call_ns).fetch_add(in_driver_ns + clock::monotonic() - ended_ns, Relaxed);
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
            _ => None,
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

/// # Safety
/// `data` must belong to the resource callback `id`.
#[inline(never)]
unsafe fn on_resource(shared: &Shared, id: u32, data: &ResourceData) {
    if shared.engines.is_on() {
        // SAFETY: by the caller's promise.
        unsafe { shared.engines.on_resource(id, data) };
    }
    match id {
        sys::CONTEXT_CREATED => _ = driver::is_initialized(),
        sys::CONTEXT_DESTROYED => {
            if let Some(mut contexts) = guard::lock_with_timeout(&shared.contexts) {
                contexts.retain(|&context| context != data.context.addr());
            }
            shared.destroyed_contexts.fetch_add(1, Relaxed);
        }
        sys::NODE_CREATED | sys::NODE_CLONED | sys::NODE_UPDATED | sys::NODE_DESTROYED => {
            // SAFETY: for these ids the descriptor is graph data, whose nodes are alive.
            unsafe {
                if let Some(graph) = data.descriptor.cast::<GraphData>().as_ref() {
                    on_node(shared, id, graph);
                }
            }
        }
        _ => {}
    }
}

/// # Safety
/// `graph` must belong to the node callback `id`.
unsafe fn on_node(shared: &Shared, id: u32, graph: &GraphData) {
    shared.has_seen_graphs.store(true, Relaxed);
    // The call may be one that is not followed, and CUPTI must stay until the node has been read.
    let ticket = shared.gate.enter(false);
    // SAFETY: by the caller's promise.
    let read = || unsafe { graphs::Event::read(shared.client, id, graph) };
    let event = (!shared.finalizer.has_begun()).then(read);
    shared.gate.leave(ticket);
    let Some(event) = event else { return };
    match active(shared) {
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
unsafe fn on_fatal(shared: &Shared, data: &StateData) {
    let mut error = shared.client.api.describe(data.result);
    if !data.message.is_null() {
        // SAFETY: by the caller's promise.
        let message = unsafe { CStr::from_ptr(data.message) }.to_string_lossy();
        error = format!("{error}: {message:.300}");
    }
    let _ = shared.fatal_error.set(error);
}

#[cfg(test)]
mod tests;
