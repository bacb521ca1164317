//! Completes an event with its ranges and stacks, and sends it.
//!
//! Plain reads fail on a page that is swapped out, never touched, or marked for NUMA balancing. A
//! sleepable program then lets go of everything, faults the page in, and starts again. It never
//! sleeps while it holds a scratch slot or a reservation, because a process can make a fault last
//! for ever, and would so stall all the others.

use gpufl_abi::call::{MAX_RANGE_PATH, RangePath, flags::NO_STACK};
use gpufl_abi::maps::Thread;
use gpufl_abi::ring::{Content, Event, MAX_BLOB, PAGE_BYTES, Source};

use crate::output::{self, SENT_OK};
use crate::scratch::{Fault, Scratch};
use crate::{arch, invocation, known, memory, python, raw_stack};

const MAX_RETRIES: u32 = 32;

/// Sends the event once, with as much as can be read.
#[inline(always)]
pub fn send<const SLEEPABLE: bool>(event: &mut Event) {
    invocation::send_invocation(&event.header);
    event.header.content = Content::Event as u32;
    if event.call.flags & NO_STACK != 0 {
        output::send_event(event, 0);
        return;
    }
    if SLEEPABLE {
        let mut fault = Fault::default();
        for _ in 0..MAX_RETRIES {
            if attempt(event, &mut fault) != 0 {
                return;
            }
            if fault_in(fault.address, fault.len) == 0 {
                break;
            }
        }
    }
    attempt(event, core::ptr::null_mut());
}

/// Makes an event that is inside a probed wait start from the wait's caller.
#[inline(always)]
pub fn leave_wait(event: &mut Event, thread: &Thread) -> bool {
    // A return probe that was detached in mid-call leaves its wait behind.
    let inside =
        thread.wait_caller.sp > event.registers.sp && arch::returns_to_probe(&thread.wait_caller);
    if inside {
        event.registers = thread.wait_caller;
    }
    inside
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn fault_in(address: u64, len: u64) -> u32 {
    for page in 0..=MAX_BLOB.div_ceil(PAGE_BYTES) as u64 {
        let offset = page * PAGE_BYTES as u64;
        if !memory::touch(address + offset.min(len - 1)) {
            return 0;
        }
        if offset >= len {
            break;
        }
    }
    1
}

/// Returns whether the event was sent. Given somewhere to report a fault, it gives up at the first.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn attempt(event: *const Event, fault: *mut Fault) -> u32 {
    let Some(event) = memory::checked(event) else {
        return 1;
    };
    let Some(scratch) = Scratch::claim() else {
        output::send_event(event, 0);
        return 1;
    };
    memory::assign(&mut scratch.event, event);
    scratch.fault.len = 0;

    add_ranges(scratch);
    python::add_python_stack(scratch);
    // A sample can land on any instruction, so its stack is never worth teaching.
    let teachable = event.source != Source::Sample as u8;
    if teachable {
        scratch.event.known_stack = known::find_known_stack(scratch);
    }
    let must_copy = scratch.event.known_stack == 0 && !output::crowded();
    if let Some(fault) = memory::checked_mut(fault) {
        if must_copy {
            raw_stack::find_stack_hole(scratch);
        }
        if scratch.fault.len != 0 {
            *fault = scratch.fault;
            scratch.release();
            return 0;
        }
    }
    if must_copy {
        scratch.event.pages = raw_stack::send_stack_pages(scratch) as u16;
    }
    output::send_event(&scratch.event, (must_copy && teachable).into());
    scratch.release();
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_ranges(scratch: *mut Scratch) -> u32 {
    let Some(scratch) =
        memory::checked_mut(scratch).filter(|scratch| scratch.event.call.ranges != 0)
    else {
        return 0;
    };
    let Some(path) = scratch.read::<RangePath>(scratch.event.call.ranges) else {
        return 0;
    };
    if path.hash != 0 && !output::was_sent(&scratch.event.header, Content::RangePath, path.hash) {
        let len = (path.len as usize).min(MAX_RANGE_PATH);
        if scratch.send(Content::RangePath, path.hash, 0, path.text, len) != SENT_OK {
            return 0;
        }
        // A sample may have caught the shim between writing the text and the hash.
        if scratch.event.source != Source::Sample as u8 {
            output::mark_sent(&scratch.event.header, Content::RangePath, path.hash);
        }
    }
    scratch.event.ranges = path.hash;
    0
}
