//! The shim's two probes. Anyone can fire them with any arguments.

use core::mem::offset_of;

use aya_ebpf::bindings::pt_regs;
use gpufl_abi::batch::{self, MAX_BATCH};
use gpufl_abi::call::CallProbe;
use gpufl_abi::ring::{Blob, Content, Event, Loss, Source};

use crate::arch::Probe;
use crate::output::{self, NO_ROOM, SENT_OK, count_loss};
use crate::{capture, invocation, memory, task};

/// `call(address)`.
#[inline(always)]
pub fn call<const SLEEPABLE: bool>(context: *mut pt_regs) {
    let probe = Probe::new(context);
    let mut event = Event {
        source: Source::Shim as u8,
        ..Event::default()
    };
    if task::identify(&mut event.header) == 0 {
        return;
    }
    const {
        let distance = offset_of!(Event, registers) - offset_of!(Event, call);
        assert!(distance == offset_of!(CallProbe, registers));
        // The walk over Python's frames takes the layout from there, and leaves its result in its place.
        let distance = offset_of!(Event, python) - offset_of!(Event, call);
        assert!(distance == offset_of!(CallProbe, layout));
    }
    // SAFETY: the event holds a `CallProbe`'s fields in the same order, and any bytes are valid.
    let read = unsafe {
        memory::copy_user(
            (&raw mut event).cast::<u8>().add(offset_of!(Event, call)),
            probe.argument::<0>(),
            size_of::<CallProbe>(),
        )
    };
    if !read || event.call.version != gpufl_abi::VERSION {
        count_loss(event.header.pid, Loss::Malformed as u32, 1);
        return;
    }
    if let Some(thread) = task::thread(&event.header) {
        thread.ranges = event.call.ranges;
        thread.shim_spoke = 1;
        if capture::leave_wait(&mut event, thread) {
            // The probe on the wait's return must not report it again.
            thread.wait_start_ns = 0;
        }
    }
    capture::send::<SLEEPABLE>(&mut event);
}

/// `batch(address, length)`.
#[inline(always)]
pub fn batch(context: *mut pt_regs) {
    let probe = Probe::new(context);
    let (address, len) = (probe.argument::<0>(), probe.argument::<1>());
    let mut blob = Blob {
        len: len as u32,
        ..Blob::default()
    };
    blob.header.content = Content::Batch as u32;
    if task::identify(&mut blob.header) == 0 {
        return;
    }
    invocation::send_invocation(&blob.header);
    let header = memory::user::<batch::Header>(address).filter(|_| len <= MAX_BATCH as u64);
    let (reason, count) =
        match header.map(|header| (header.events, output::send_batch(&blob, address))) {
            Some((_, SENT_OK)) => return,
            Some((events, NO_ROOM)) => (Loss::ActivityRingFull, events.into()),
            _ => (Loss::Malformed, 1),
        };
    count_loss(blob.header.pid, reason as u32, count);
}
