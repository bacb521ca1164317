//! Unwinds a copied stack. The bytes go no further than this.

use std::sync::Arc;

use gpufl_abi::ring::{Event, LINK_ARGUMENT, MAX_STACK_PAGES, Source};
use gpufl_stacks::{AddressSpace, Frame, Missing, Registers, Stack, Unwinder};

use super::pages::{Page, read};
use super::process::Process;
use crate::clock::SECOND;
use crate::step::NativeStack;

/// The event's stack, and whether the same checks will always give it.
pub fn unwind(
    unwinder: &mut Unwinder,
    process: &mut Process,
    event: &Event,
    pages: &[Page],
    now: u64,
) -> Option<(Stack, bool)> {
    if pages.is_empty() {
        return None;
    }
    let is_sample = event.source == Source::Sample as u8;
    let registers = Registers {
        ip: event.registers.ip,
        sp: event.registers.sp,
        bp: event.registers.fp,
        link: Some(event.call.args[LINK_ARGUMENT]).filter(|_| is_sample),
    };
    let time = event.header.time_ns;
    let mut run = |process: &Process| {
        let interpreter = process
            .followed
            .as_ref()
            .and_then(|it| it.interpreter.as_deref());
        unwinder.unwind(&process.space, interpreter, time, registers, |slot| {
            read(pages, registers.sp.checked_add(slot.into())?)
        })
    };
    let mut stack = run(process);
    // Code can also appear with no record, by `mremap`, or after perf has stopped following.
    if matches!(stack.missing, Some(Missing::Mapping(_))) && now > process.maps_read + SECOND {
        process.read_maps(time, now);
        stack = run(process);
    }
    let whole = match stack.missing {
        None => true,
        Some(Missing::Slot(_)) => pages.len() == MAX_STACK_PAGES,
        Some(Missing::Mapping(_)) => process.complete && process.maps_read >= time,
        Some(Missing::File) => false,
    };
    Some((stack, whole && !is_sample))
}

/// A known stack, with the files that were at its addresses at `time`. eBPF goes on recognizing it for
/// a moment after a library has taken another's place.
pub fn remapped(stack: Arc<NativeStack>, space: &AddressSpace, time: u64) -> Arc<NativeStack> {
    let place = |frame: &Frame| {
        let mapping = space.find(time, frame.address.saturating_sub(frame.is_return.into()));
        match mapping.filter(|mapping| mapping.module.is_some()) {
            Some(mapping) => Frame {
                module: mapping.module.clone(),
                offset: mapping.offset_of(frame.address),
                ..frame.clone()
            },
            None => frame.clone(),
        }
    };
    let frames: Vec<_> = stack.frames.iter().map(place).collect();
    let place_of = |frame: &Frame| (frame.module.as_ref().map(Arc::as_ptr), frame.offset);
    if frames
        .iter()
        .map(place_of)
        .eq(stack.frames.iter().map(place_of))
    {
        return stack;
    }
    NativeStack::uncached(frames, stack.end)
}
