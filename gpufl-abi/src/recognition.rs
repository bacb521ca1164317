//! How an agent teaches the shim to recognize stacks, so that a call needs no probe.
//!
//! 1. The agent unwinds a native stack that keeps coming, and writes its [`Pattern`] to the shim's
//!    [`Inbox`].
//! 2. At each call that matches the pattern, the shim hashes the pattern, the thread and its Python
//!    frames into a *stack key*. It still fires the `call` probe, with the key in [`KEY_ARGUMENT`].
//! 3. Once a key has come several times with the same frames, the agent confirms it in the inbox.
//! 4. From then on the call is a [`crate::batch::KnownCall`] in the next batch.
//!
//! Several agents may write at once, and nothing is acknowledged. A write that is lost only keeps
//! calls on the probe, where the agent sees them and writes again.

use crate::{mix, python};

/// The element of [`crate::call::Call::args`] that holds the stack key, or zero.
pub const KEY_ARGUMENT: usize = 1;
/// A stack with more checks than this is not taught.
pub const MAX_CHECKS: usize = 500;
/// How many patterns the inbox holds.
pub const PATTERN_SLOTS: usize = 128;
/// How many keys it holds.
pub const KEY_SLOTS: usize = 1 << 16;

record! {
    /// One value that a native stack's frames depend on.
    pub struct Check: 16 {
        /// The value, less the stack pointer if `relative`.
        pub expected: u64,
        /// Its offset from the stack pointer, or [`crate::maps::SLOT_FRAME_POINTER`].
        pub slot: u32,
        /// Whether the value is an address on the stack.
        pub relative: u32,
    }
}

record! {
    /// Any stack with this instruction pointer that passes these checks has the same native frames.
    pub struct Pattern: 8112 {
        /// [`Pattern::digest`], which tells a whole pattern from one that is being written.
        pub checksum: u64,
        /// The [`crate::control::Requests::stack_epoch`] in which it holds.
        pub epoch: u64,
        /// The instruction pointer.
        pub ip: u64,
        /// How many checks there are.
        pub count: u64,
        /// A recorder that has no eBPF gives the stack's generation and id, so that the shim need not
        /// copy it again. Otherwise they are zero.
        pub known: [u32; 2],
        /// The interpreter, or zeroes if no frame of the stack can be running Python.
        pub python: python::Layout,
        /// In the order in which unwinding read them, so each is on the stack if the earlier ones pass.
        pub checks: [Check; MAX_CHECKS],
    }
}

impl Pattern {
    /// A hash of all but the checksum. It is never zero.
    pub fn digest(&self) -> u64 {
        let words: &[u64] = bytemuck::cast_slice(core::slice::from_ref(self));
        words[1..].iter().copied().fold(0, mix) | 1
    }

    /// Its place in [`Inbox::patterns`].
    pub fn slot(&self) -> usize {
        (self.checksum >> 1) as usize % PATTERN_SLOTS
    }
}

/// Memory of the shim's that agents write, at [`crate::control::Status::inbox`].
#[repr(C)]
pub struct Inbox {
    /// The shim's thread copies new ones at each poll.
    pub patterns: [Pattern; PATTERN_SLOTS],
    /// The confirmed keys, each at its [`key_slot`].
    pub keys: [u64; KEY_SLOTS],
}

/// A key's place in [`Inbox::keys`].
pub const fn key_slot(key: u64) -> usize {
    (key >> 32) as usize % KEY_SLOTS
}
