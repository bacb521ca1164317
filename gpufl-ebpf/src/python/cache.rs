//! Caches reads of the process's memory, which are most of a walk's cost. The cache lasts for one
//! walk, during which the thread's frames and their code objects cannot change.

use gpufl_abi::mix;
use gpufl_abi::python::{MAX_FRAMES, Style};
use gpufl_abi::ring::PAGE_BYTES;

use crate::memory::{self, at_most, copy_user};
use crate::scratch::{CHUNK_BYTES, CODE_SLOTS, Scratch};

/// How much of a frame is taken from a chunk.
const FRAME_WORDS: usize = 12;
/// A frame this little above the stack pointer is on the C stack, far from any other.
const C_STACK_BYTES: u64 = 1 << 20;

/// As [`Scratch::load`], for a frame. It returns whether it could.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn load_frame(scratch: *mut Scratch, address: u64) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let len = usize::from(scratch.walk.frame_bytes);
    let end = address.wrapping_add(len as u64);
    let is_uncacheable = scratch.walk.layout.style == Style::CFramePerFrame as u8
        || address.wrapping_sub(scratch.event.registers.sp) < C_STACK_BYTES
        || len > 8 * FRAME_WORDS
        || !address.is_multiple_of(8);
    if is_uncacheable {
        return scratch.load(address, len).is_some().into();
    }
    let cache = &mut scratch.cache;
    if address < cache.chunk_start || end > cache.chunk_end {
        // The page before may not be mapped.
        let page = address & !(PAGE_BYTES as u64 - 1);
        let start = end.saturating_sub(CHUNK_BYTES as u64).max(page);
        let bytes = at_most::<CHUNK_BYTES>(end.wrapping_sub(start) as usize);
        // SAFETY: the chunk has `CHUNK_BYTES`.
        if !unsafe { copy_user(cache.chunk.as_mut_ptr().cast(), start, bytes) } {
            cache.clear();
            scratch.note_fault(address, len);
            return 0;
        }
        (cache.chunk_start, cache.chunk_end) = (start, end);
    }
    let first = (address.wrapping_sub(cache.chunk_start) / 8) as usize;
    for word in 0..FRAME_WORDS {
        scratch.buffer[word] = cache.chunk[first.wrapping_add(word) % (CHUNK_BYTES / 8)];
    }
    1
}

/// The key of `code` if an earlier frame of this walk had that code object, or else zero. It also
/// records that the frame about to be added has it.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn cached_code_key(scratch: *mut Scratch, code: u64) -> u64 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let count = scratch.walk.count;
    let slot = &mut scratch.cache.frame_by_code[mix(0, code) as usize % CODE_SLOTS];
    let index = at_most::<{ MAX_FRAMES - 1 }>(core::mem::replace(slot, count as u16).into());
    if index < count as usize && scratch.code_addresses[index] == code {
        scratch.frames[index].code
    } else {
        0
    }
}
