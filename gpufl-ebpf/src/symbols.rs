//! Probes on functions' symbols: libcuda's launches, waits and updates of graphs, and PyTorch's `backward` and allocator.

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::generated::{bpf_get_attach_cookie, bpf_get_prandom_u32};
use gpufl_abi::call::{IN_CHILD, Kind, flags::BLOCKING, flags::NO_STACK};
use gpufl_abi::maps::{Cookie, Signature};
use gpufl_abi::ring::{Event, Shape, Source};

use crate::arch::Probe;
use crate::maps::PROCESSES;
use crate::{allocator, capture, memory, stream_capture, task};

/// Beside a wait this long a stack costs little, so it is never left out.
const LONG_WAIT_NS: u64 = 400_000;
/// `CU_GRAPH_NODE_TYPE_GRAPH`.
const CHILD_GRAPH: u32 = 4;
/// The offset of `CUlaunchConfig.hStream`.
const CONFIG_STREAM: u64 = 32;

/// Draws whether a call is reported, and gives it its weight.
#[inline(always)]
fn is_drawn(event: &mut Event) -> bool {
    // SAFETY: the value is read at once, and a preallocated map never frees one.
    let process = unsafe { PROCESSES.get(event.header.pid) };
    let weight = process.map_or(0, |process| process.symbol_weight);
    event.call.weight = weight;
    // SAFETY: the helper takes no arguments.
    weight <= 1 || unsafe { bpf_get_prandom_u32() } % u32::from(weight) == 0
}

/// The stream that a launch is for.
#[inline(always)]
fn stream(probe: Probe, cookie: Cookie) -> u64 {
    if cookie.signature == Signature::Launch as u8 {
        probe.argument::<8>()
    } else if cookie.signature == Signature::LaunchConfig as u8 {
        memory::user(probe.argument::<0>().wrapping_add(CONFIG_STREAM)).unwrap_or(0)
    } else {
        probe.argument::<1>()
    }
}

/// A function's entry. Its [`Cookie`] says which.
#[inline(always)]
pub fn entry<const SLEEPABLE: bool>(context: *mut pt_regs) -> Option<()> {
    let probe = Probe::new(context);
    // SAFETY: the helper takes the program's context.
    let cookie: Cookie = bytemuck::cast(unsafe { bpf_get_attach_cookie(context.cast()) });
    let mut event = Event {
        source: Source::Symbol as u8,
        ..Event::default()
    };
    (task::identify(&mut event.header) != 0).then_some(())?;
    if cookie.signature >= Signature::BeginCapture as u8 {
        stream_capture::follow(&event.header, cookie, probe);
        return None;
    }
    if cookie.signature == Signature::Allocator as u8 {
        allocator::read(probe, cookie.kind, &mut event)?;
        capture::send::<SLEEPABLE>(&mut event);
        return None;
    }
    if cookie.kind == Kind::NodeCloned as u8 {
        // A node of any other type keeps its stack when its parameters are set.
        let is_update = cookie.signature != Signature::NodeParams as u8
            || memory::user::<u32>(probe.argument::<2>()).is_none_or(|it| it == CHILD_GRAPH);
        is_update.then_some(())?;
        (event.call.kind, event.call.flags) = (Kind::GraphUpdate as u8, NO_STACK);
        let is_of_child = cookie.signature != Signature::Opaque as u8;
        event.call.args[0] = probe.argument::<0>() | (IN_CHILD * u64::from(is_of_child));
        capture::send::<SLEEPABLE>(&mut event);
        return None;
    }
    let thread = task::thread(&event.header)?;
    event.registers = probe.caller()?;

    if cookie.kind == Kind::Wait as u8 {
        thread.wait_caller = event.registers;
        thread.wait_start_ns = event.header.time_ns;
        thread.wait_api = cookie.api;
        return None;
    }
    thread.launch_start_ns = 0;
    // Where the shim reported the last launch, it will report this one too.
    if cookie.kind != Kind::Backward as u8 && core::mem::take(&mut thread.shim_spoke) != 0 {
        return None;
    }
    if cookie.kind != Kind::Backward as u8 {
        is_drawn(&mut event).then_some(())?;
        (!stream_capture::is_captured(&event.header, cookie, stream(probe, cookie)))
            .then_some(())?;
        thread.launch_start_ns = event.header.time_ns;
    }
    (event.call.kind, event.call.api, event.call.ranges) = (cookie.kind, cookie.api, thread.ranges);
    if cookie.signature == Signature::Launch as u8 {
        let shared_bytes = probe.argument::<7>() as u32;
        let depth = probe.argument::<6>();
        let block = [probe.argument::<4>(), probe.argument::<5>(), depth].map(|size| size as u32);
        let grid = [
            probe.argument::<1>(),
            probe.argument::<2>(),
            probe.argument::<3>(),
        ]
        .map(|size| size as u32);
        [event.call.args[1], event.call.args[2]] = Shape {
            grid,
            block,
            shared_bytes,
        }
        .pack();
        event.call.args[0] = probe.argument::<0>();
    } else if cookie.signature == Signature::LaunchConfig as u8 {
        event.call.args[0] = probe.argument::<1>();
        if let Some([x, y, z, a, b, c, shared_bytes]) =
            memory::user::<[u32; 7]>(probe.argument::<0>())
        {
            [event.call.args[1], event.call.args[2]] = Shape {
                grid: [x, y, z],
                block: [a, b, c],
                shared_bytes,
            }
            .pack();
        }
    }
    capture::send::<SLEEPABLE>(&mut event);
    None
}

/// A launch's return. One that failed is taken back.
#[inline(always)]
pub fn launch_return(context: *mut pt_regs) -> Option<()> {
    (Probe::new(context).result() as u32 != 0).then_some(())?;
    let mut event = Event {
        source: Source::Symbol as u8,
        ..Event::default()
    };
    (task::identify(&mut event.header) != 0).then_some(())?;
    event.call.args[0] = core::mem::take(&mut task::thread(&event.header)?.launch_start_ns);
    (event.call.args[0] != 0).then_some(())?;
    (event.call.kind, event.call.flags) = (Kind::LaunchFailed as u8, NO_STACK);
    capture::send::<false>(&mut event);
    None
}

/// A wait's return.
#[inline(always)]
pub fn wait_return<const SLEEPABLE: bool>() -> Option<()> {
    let mut event = Event {
        source: Source::Symbol as u8,
        ..Event::default()
    };
    (task::identify(&mut event.header) != 0).then_some(())?;
    let thread = task::thread(&event.header)?;
    event.registers = core::mem::take(&mut thread.wait_caller);
    let start_ns = core::mem::take(&mut thread.wait_start_ns);
    if start_ns != 0 {
        (event.call.kind, event.call.flags) = (Kind::Wait as u8, BLOCKING);
        (event.call.api, event.call.ranges) = (thread.wait_api, thread.ranges);
        event.call.duration_ns = event.header.time_ns - start_ns;
        (event.call.duration_ns >= LONG_WAIT_NS || is_drawn(&mut event)).then_some(())?;
        capture::send::<SLEEPABLE>(&mut event);
    }
    None
}
