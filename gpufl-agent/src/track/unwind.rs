//! Puts a copied stack together from its pages, and unwinds it. The bytes go no further than this.

use std::sync::Arc;

use foldhash::HashMap;
use gpufl_abi::ring::{Blob, Event, MAX_STACK_PAGES, Source};
use gpufl_stacks::{AddressSpace, Frame, Missing, Registers, Stack, Unwinder};

use super::process::Process;
use crate::clock::SECOND;
use crate::step::NativeStack;

/// Pages wait only for the rest of their own capture, so few threads have any at one time.
const MAX_WAITING_STACKS: usize = 256;

pub struct Page {
    address: u64,
    bytes: Box<[u8]>,
}

/// The pages whose event has not come yet, by its thread and time.
#[derive(Default)]
pub struct Pages(HashMap<(u32, u64), Vec<Page>>);

impl Pages {
    pub fn add(&mut self, blob: &Blob, bytes: &[u8]) {
        if self.0.len() > MAX_WAITING_STACKS {
            // Their events were lost.
            let mut times: Vec<_> = self.0.keys().map(|(_, time)| *time).collect();
            self.forget_before(*times.select_nth_unstable(MAX_WAITING_STACKS / 2).1);
        }
        self.0
            .entry((blob.header.tid, blob.header.time_ns))
            .or_default()
            .push(Page {
                address: blob.key,
                bytes: bytes.into(),
            });
    }

    /// Puts a return address back where it stood, if that page came.
    pub fn restore(&mut self, blob: &Blob, bytes: &[u8]) -> Option<()> {
        let pages = self.0.get_mut(&(blob.header.tid, blob.header.time_ns))?;
        let page = pages.iter_mut().rfind(|page| page.address <= blob.key)?;
        let at = usize::try_from(blob.key - page.address).ok()?;
        let slot = page.bytes.get_mut(at..)?.get_mut(..bytes.len())?;
        slot.copy_from_slice(bytes);
        Some(())
    }

    pub fn take(&mut self, event: &Event) -> Vec<Page> {
        if event.pages == 0 {
            return Vec::new();
        }
        self.0
            .remove(&(event.header.tid, event.header.time_ns))
            .unwrap_or_default()
    }

    pub fn forget_before(&mut self, time: u64) {
        self.0.retain(|(_, taken), _| *taken >= time);
    }
}

fn read(pages: &[Page], address: u64) -> Option<u64> {
    let page = &pages[pages
        .partition_point(|page| page.address <= address)
        .checked_sub(1)?];
    let bytes = page
        .bytes
        .get(usize::try_from(address - page.address).ok()?..)?;
    Some(u64::from_ne_bytes(*bytes.first_chunk()?))
}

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
    let registers = Registers {
        ip: event.registers.ip,
        sp: event.registers.sp,
        bp: event.registers.fp,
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
        Some(Missing::Mapping(_)) => process.maps_read >= time,
    };
    Some((stack, whole && event.source != Source::Sample as u8))
}

/// A stack that is not remembered.
pub fn passing(stack: Stack) -> Arc<NativeStack> {
    Arc::new(NativeStack {
        id: 0,
        frames: stack.frames,
        end: stack.end,
    })
}

/// A known stack, with the files that were at its addresses at `time`. eBPF goes on recognizing it for
/// a moment after a library has taken another's place.
pub fn placed_anew(stack: Arc<NativeStack>, space: &AddressSpace, time: u64) -> Arc<NativeStack> {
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
    Arc::new(NativeStack {
        id: 0,
        frames,
        end: stack.end,
    })
}
