//! Working memory for one capture, since a program's own stack has only 512 bytes.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use bytemuck::Pod;
use gpufl_abi::maps::GROUP_BYTES;
use gpufl_abi::python::{Frame, Layout, MAX_FRAMES, MAX_MODULES, Module};
use gpufl_abi::ring::{Blob, Content, Event};

use crate::memory::{self, at_most, atomic_add, volatile};
use crate::output::{self, UNREADABLE};

/// A probe can be preempted, or interrupted by a sample, so each CPU has several.
const SLOTS: u32 = 8;
pub const CHUNK_BYTES: usize = 1024;
pub const CODE_SLOTS: usize = 64;
pub const NAME_SLOTS: usize = 256;

#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(SLOTS, 0);

/// Memory of the process that could not be read.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Fault {
    pub address: u64,
    /// Zero when there was no fault.
    pub len: u64,
}

/// The state of a walk over Python frames.
#[repr(C)]
pub struct Walk {
    pub layout: Layout,
    /// The next frame, or zero at the end.
    pub frame: u64,
    /// The `CFrame` that it runs in, in the styles that have them.
    pub cframe: u64,
    /// The next thread state to try, and the interpreter whose threads come after those.
    pub thread_state: u64,
    pub interpreter: u64,
    pub hash: u64,
    pub count: u32,
    pub module_count: u32,
    /// How much of a frame and of a code object holds the fields that are needed. Reading more
    /// could run into an unmapped page.
    pub frame_bytes: u16,
    pub code_bytes: u16,
}

/// What that walk has read already.
#[repr(C)]
pub struct WalkCache {
    /// From Python 3.11 a caller's frame lies just below its callee's, so one read brings several.
    pub chunk: [u64; CHUNK_BYTES / 8],
    pub chunk_start: u64,
    pub chunk_end: u64,
    /// Maps the hash of a code object's address to the index of a frame that may have that code.
    pub frame_by_code: [u16; CODE_SLOTS],
}

impl WalkCache {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.chunk_end = 0;
    }
}

#[repr(C)]
pub struct Scratch {
    users: u64,
    /// The first read that failed.
    pub fault: Fault,
    pub event: Event,
    pub blob: Blob,
    pub walk: Walk,
    pub cache: WalkCache,
    /// What [`Scratch::load`] read last.
    pub buffer: [u64; GROUP_BYTES / 8],
    pub frames: [Frame; MAX_FRAMES],
    /// The address of each frame's code object.
    pub code_addresses: [u64; MAX_FRAMES],
    pub modules: [Module; MAX_MODULES],
    /// Code objects whose names were read, and whether each calls a module. It lasts from walk to walk.
    pub named: [u64; NAME_SLOTS],
}

impl Scratch {
    /// Takes a free slot of this CPU. Two programs that race for one may both skip it, but can
    /// never both get it.
    #[inline(always)]
    pub fn claim() -> Option<&'static mut Self> {
        for slot in 0..SLOTS {
            // SAFETY: only the count of users is touched until the slot is ours.
            let scratch = unsafe { &mut *SCRATCH.get_ptr_mut(slot)? };
            atomic_add(&mut scratch.users, 1);
            if volatile(&scratch.users) == 1 {
                return Some(scratch);
            }
            scratch.release();
        }
        None
    }

    #[inline(always)]
    pub fn release(&mut self) {
        atomic_add(&mut self.users, u64::MAX);
    }

    #[inline(always)]
    pub fn note_fault(&mut self, address: u64, len: usize) {
        if self.fault.len == 0 {
            self.fault = Fault {
                address,
                len: len as u64,
            };
        }
    }

    /// Reads one value from the process.
    #[inline(always)]
    pub fn read<T: Pod>(&mut self, address: u64) -> Option<T> {
        let value = memory::user(address);
        if value.is_none() {
            self.note_fault(address, size_of::<T>());
        }
        value
    }

    /// Reads some of the process's memory, for [`Scratch::word`] to pick from.
    #[inline(always)]
    pub fn load(&mut self, address: u64, len: usize) -> Option<()> {
        let len = at_most::<GROUP_BYTES>(len);
        // SAFETY: the buffer has `GROUP_BYTES`.
        if unsafe { memory::copy_user(self.buffer.as_mut_ptr().cast(), address, len) } {
            return Some(());
        }
        self.note_fault(address, len);
        None
    }

    /// The loaded bytes from `offset` to the end of their aligned word.
    #[inline(always)]
    pub fn word(&self, offset: u16) -> u64 {
        self.buffer[usize::from(offset / 8) % (GROUP_BYTES / 8)] >> (offset % 8 * 8)
    }

    /// Sends `len` bytes at `from`, under the event's header.
    #[inline(always)]
    pub fn send(&mut self, content: Content, key: u64, detail: u32, from: u64, len: usize) -> u32 {
        (self.blob.key, self.blob.len, self.blob.detail) = (key, len as u32, detail);
        memory::assign(&mut self.blob.header, &self.event.header);
        self.blob.header.content = content as u32;
        let result = output::send_blob(&self.blob, from);
        if result == UNREADABLE {
            self.note_fault(from, len);
        }
        result
    }
}
