//! Copies the live part of a thread's stack, page by page.

use gpufl_abi::maps::GROUP_BYTES;
use gpufl_abi::ring::{Content, MAX_STACK_PAGES, PAGE_BYTES, PAGE_KEPT_NS, PageCopy, Source};

use crate::maps::{KEPT_PAGES, config};
use crate::output::{NO_ROOM, SENT_OK};
use crate::scratch::Scratch;
use crate::{arch, memory, task};

const PAGE: u64 = PAGE_BYTES as u64;
const MAX_BYTES: u64 = MAX_STACK_PAGES as u64 * PAGE;

/// The first page of the stack, and the stack's top if that is within reach.
#[inline(always)]
fn extent(scratch: &Scratch) -> (u64, Option<u64>) {
    let first = scratch.event.registers.sp & !(PAGE - 1);
    let within_reach = |top: u64| (top.wrapping_sub(first) < MAX_BYTES).then_some(top);
    (
        first,
        within_reach(task::thread_pointer()).or_else(|| within_reach(task::main_stack_top())),
    )
}

/// Notes the first page that is not resident as a fault. With no known top, as on a fiber's stack,
/// the next mapping could be anything, and is best left untouched.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_stack_hole(scratch: *mut Scratch) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let (first, Some(top)) = extent(scratch) else {
        return 0;
    };
    for page in 0..MAX_STACK_PAGES as u64 {
        let address = first + page * PAGE;
        if address > top {
            break;
        }
        if memory::user::<u8>(address).is_none() {
            scratch.note_fault(address, (top - address + 1) as usize);
            break;
        }
    }
    0
}

/// Returns how many pages were sent. A large frame can hold pages that were never touched, so a
/// hole does not end the stack.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_stack_pages(scratch: *mut Scratch) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let (first, top) = extent(scratch);
    let top = top.unwrap_or(u64::MAX);
    scratch.event.pages = 0;
    for page in 0..MAX_STACK_PAGES as u64 {
        let address = first + page * PAGE;
        if address > top || send_page(scratch, address) == NO_ROOM {
            break;
        }
    }
    let mut probed = task::probed_return();
    for _ in 0..task::MAX_PROBED_RETURNS {
        if probed == 0 {
            break;
        }
        send_return_address(scratch, probed);
        probed = memory::kernel(probed, config!(kernel.return_next));
    }
    scratch.event.pages.into()
}

/// A return probe puts the kernel's trampoline in place of the caller, and only the kernel still
/// knows the caller.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_return_address(scratch: *mut Scratch, probed: u64) -> u32 {
    let slot = memory::kernel(probed, config!(kernel.return_slot));
    let Some((scratch, detail)) = memory::checked_mut(scratch).zip(arch::return_detail(slot))
    else {
        return 0;
    };
    let from = probed + u64::from(config!(kernel.return_address));
    scratch.send(Content::ReturnAddress, slot, detail, from, size_of::<u64>())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_page(scratch: *mut Scratch, address: u64) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return NO_ROOM;
    };
    // A sample can interrupt its thread's probe, and must not change what that refers to.
    let may_keep = scratch.event.source != Source::Sample as u8;
    let hash = if may_keep {
        hash_page(scratch, address)
    } else {
        0
    };
    let key = [scratch.event.header.tid.into(), address];
    let now = scratch.event.header.time_ns;
    // SAFETY: the value is read at once, and a preallocated map never frees one.
    let (copy, len) = match unsafe { KEPT_PAGES.get(key) } {
        _ if hash == 0 => (PageCopy::Plain, PAGE_BYTES),
        Some(&[kept, sent]) if kept == hash && now < sent + PAGE_KEPT_NS => {
            (PageCopy::Unchanged, 0)
        }
        _ => (PageCopy::Kept, PAGE_BYTES),
    };
    let result = scratch.send(Content::StackPage, address, copy as u32, address, len);
    if result == SENT_OK {
        scratch.event.pages += 1;
        if copy == PageCopy::Kept && KEPT_PAGES.insert(key, [hash, now], 0).is_err() {
            let _ = KEPT_PAGES.remove(key);
        }
    }
    result
}

/// Zero if the page cannot be read.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn hash_page(scratch: *mut Scratch, address: u64) -> u64 {
    const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let mut hash = MULTIPLIER;
    for chunk in 0..PAGE_BYTES / GROUP_BYTES {
        let from = address + (chunk * GROUP_BYTES) as u64;
        if scratch.load(from, GROUP_BYTES).is_none() {
            return 0;
        }
        for word in &scratch.buffer {
            hash = (hash ^ word).wrapping_mul(MULTIPLIER);
            hash ^= hash >> 32;
        }
    }
    hash
}
