//! The result of unwinding: native frames, and the inputs that they depend on.

use std::ops::Range;
use std::sync::Arc;

use crate::Module;

/// The most frames in a stack. The innermost are kept.
pub const MAX_FRAMES: usize = 512;

/// One native frame.
#[derive(Clone, Debug)]
pub struct Frame {
    /// The address in the process.
    pub address: u64,
    /// The file that holds the code, or `None` for anonymous memory.
    pub module: Option<Arc<Module>>,
    /// The offset of `address` in that file, or else `address` itself.
    pub offset: u64,
    /// Whether `address` is a return address, which lies just after the instruction that matters.
    pub is_return: bool,
    /// The frame's part of the stack, as offsets from the initial stack pointer. It is empty for
    /// the outermost frame if its end is unknown.
    pub stack: Range<u32>,
}

/// Why a stack has no more frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    /// The last frame is the thread's first.
    Root,
    /// The copy of the stack ran out, or there are [`MAX_FRAMES`] frames.
    Truncated,
    /// The last frame's caller cannot be found.
    Failed,
}

/// One input that a stack's frames depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    /// The offset of eight bytes from the initial stack pointer, or
    /// [`SLOT_FRAME_POINTER`](gpufl_abi::maps::SLOT_FRAME_POINTER) for that register.
    pub slot: u32,
    /// Their value within [`gpufl_abi::address_mask`], less the initial stack pointer if `relative`.
    pub expected: u64,
    /// Whether the value is an address on the stack.
    pub relative: bool,
}

/// An input that unwinding asked for and did not get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Missing {
    /// The copy of the stack lacks this slot.
    Slot(u32),
    /// No known mapping holds this address.
    Mapping(u64),
    /// A mapped file's mount does not answer.
    File,
}

/// The result of unwinding.
#[derive(Clone, Debug)]
pub struct Stack {
    /// The frames, leaf first. There is at least one.
    pub frames: Vec<Frame>,
    /// Why there are no more.
    pub end: End,
    /// Every input that the result depends on but the instruction pointer, in the order read.
    ///
    /// While the mappings stay the same, and unless something is `missing`, any stack with this
    /// instruction pointer that passes them all has these frames. Two stacks with one instruction
    /// pointer read the same slots, in the same way, up to the first value that differs.
    pub checks: Vec<Check>,
    /// The first input that was not there. With it, the same checks may lead to more frames.
    pub missing: Option<Missing>,
}

/// The registers that unwinding starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers {
    /// The instruction pointer.
    pub ip: u64,
    /// The stack pointer.
    pub sp: u64,
    /// The frame pointer register, whatever it holds.
    pub bp: u64,
    /// arm64's link register, if it is known. A function that has made no call keeps its return address
    /// there. No [`Check`] covers it, so give it only for a stack that need not be recognized.
    pub link: Option<u64>,
}
