//! Spares reads of the process, which are most of a walk's cost. Nothing here outlasts one walk, during
//! which the thread's frames and their code objects cannot change.

use gpufl_abi::mix;
use gpufl_abi::python::{MAX_FRAMES, Style};
use gpufl_abi::ring::PAGE_BYTES;

use crate::memory::{self, at_most, copy_user};
use crate::scratch::Scratch;

const CHUNK_BYTES: usize = 1024;
/// How much of a frame is taken from a chunk.
const FRAME_WORDS: usize = 12;
/// A frame this little above the stack pointer is on the C stack, far from any other.
const C_STACK_BYTES: u64 = 1 << 20;
const CODE_SLOTS: usize = 64;

#[repr(C)]
pub struct Nearby {
    /// From Python 3.11 a caller's frame lies just below its callee's, so one read brings several.
    chunk: [u64; CHUNK_BYTES / 8],
    chunk_start: u64,
    chunk_end: u64,
    /// By a hash of a code object's address, a frame that may have had it.
    frame_with: [u16; CODE_SLOTS],
}

impl Nearby {
    #[inline(always)]
    pub fn forget(&mut self) {
        self.chunk_end = 0;
    }
}

/// As [`Scratch::load`], for a frame. It returns whether it could.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn load_frame(scratch: *mut Scratch, address: u64) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let len = usize::from(scratch.walk.frame_bytes);
    let end = address.wrapping_add(len as u64);
    let is_apart = scratch.walk.layout.style == Style::CFramePerFrame as u8
        || address.wrapping_sub(scratch.event.registers.sp) < C_STACK_BYTES
        || len > 8 * FRAME_WORDS
        || !address.is_multiple_of(8);
    if is_apart {
        return scratch.load(address, len).is_some().into();
    }
    let nearby = &mut scratch.nearby;
    if address < nearby.chunk_start || end > nearby.chunk_end {
        // The page before may not be mapped.
        let page = address & !(PAGE_BYTES as u64 - 1);
        let start = end.saturating_sub(CHUNK_BYTES as u64).max(page);
        let bytes = at_most::<CHUNK_BYTES>(end.wrapping_sub(start) as usize);
        // SAFETY: the chunk has `CHUNK_BYTES`.
        if !unsafe { copy_user(nearby.chunk.as_mut_ptr().cast(), start, bytes) } {
            nearby.forget();
            scratch.note_fault(address, len);
            return 0;
        }
        (nearby.chunk_start, nearby.chunk_end) = (start, end);
    }
    let first = (address.wrapping_sub(nearby.chunk_start) / 8) as usize;
    for word in 0..FRAME_WORDS {
        scratch.buffer[word] = nearby.chunk[first.wrapping_add(word) % (CHUNK_BYTES / 8)];
    }
    1
}

/// The key of a code object that an earlier frame of this walk had, or zero. The next frame is
/// remembered as having it.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn earlier_key(scratch: *mut Scratch, code: u64) -> u64 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let count = scratch.walk.count;
    let slot = &mut scratch.nearby.frame_with[mix(0, code) as usize % CODE_SLOTS];
    let index = at_most::<{ MAX_FRAMES - 1 }>(core::mem::replace(slot, count as u16).into());
    if index < count as usize && scratch.code_addresses[index] == code {
        scratch.frames[index].code
    } else {
        0
    }
}
