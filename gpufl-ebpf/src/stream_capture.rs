//! Follows which streams are being captured into a graph, where there is no shim. A launch on one does not run.
//!
//! A capture begins on one stream, its origin. It spreads to an event that is recorded on one of its
//! streams, and from there to a stream that waits for the event. It ends for all at its origin.

use gpufl_abi::maps::{Cookie, Signature};
use gpufl_abi::mix;
use gpufl_abi::ring::Header;

use crate::arch::Probe;
use crate::maps::CAPTURED;
use crate::task;

/// `CU_STREAM_LEGACY`, which cannot be captured.
const LEGACY: u64 = 1;
/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: u64 = 2;

/// The key of a stream or an event in [`CAPTURED`], or zero for the legacy stream. It outlives neither the
/// process nor its program.
#[inline(always)]
fn key(header: &Header, cookie: Cookie, handle: u64) -> u64 {
    let handle = match handle {
        0 if cookie.per_thread != 0 => header.tid.into(),
        0 | LEGACY => return 0,
        PER_THREAD => header.tid.into(),
        other => other,
    };
    mix(mix(task::main_stack_top(), header.pid.into()), handle)
}

/// The capture that a stream or an event is a part of, if that still goes on.
#[inline(always)]
fn capture_of(key: u64) -> Option<[u64; 2]> {
    // SAFETY: the values are read at once, and a preallocated map never frees one.
    let [origin, began] = *unsafe { CAPTURED.get(key) }?;
    // SAFETY: as above.
    let [_, current] = *unsafe { CAPTURED.get(origin) }?;
    (current == began).then_some([origin, began])
}

#[inline(always)]
pub fn is_captured(header: &Header, cookie: Cookie, stream: u64) -> bool {
    capture_of(key(header, cookie, stream)).is_some()
}

/// The entry of a function that begins, spreads or ends a capture.
#[inline(always)]
pub fn follow(header: &Header, cookie: Cookie, probe: Probe) {
    let own = key(header, cookie, probe.argument::<0>());
    let capture = if cookie.signature == Signature::BeginCapture as u8 {
        Some([own, header.time_ns])
    } else if cookie.signature == Signature::EndCapture as u8 {
        None
    } else {
        capture_of(key(header, cookie, probe.argument::<1>()))
    };
    match capture {
        Some(capture) if own != 0 => drop(CAPTURED.insert(own, capture, 0)),
        _ if cookie.signature == Signature::WaitEvent as u8 => {}
        _ => drop(CAPTURED.remove(own)),
    }
}
