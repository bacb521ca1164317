//! The trampolines of `-X perf` and `-X perf_jit`.
//!
//! CPython gives each code object a copy of one small function, which only calls the evaluation loop,
//! so that `perf` can tell them apart. The copies lie in anonymous memory and have no unwind table.
//! The original is in the interpreter's file, and an address's place in its mapping says which
//! instruction of a copy it is. So the process's memory need not be read.

use super::Version;
use crate::arch::{BRANCH_TARGET, PYTHON_TRAMPOLINES};
use crate::stub::{Stub, StubFrame};
use crate::{Mapping, ObjectFile};

/// Copies are made in mappings of this size. The kernel merges those that touch.
const ARENA_BYTES: u64 = 64 << 10;
/// From 3.13, each copy starts at a multiple of this. Before, they are packed.
const ALIGNMENT: u64 = 16;

/// The shape of one interpreter's trampolines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Trampolines {
    stub: &'static Stub,
    /// The length of the marker that stands before the stub's code, if the build has those.
    prefix: u64,
    /// Copies start at multiples of this in their arena.
    stride: u64,
}

impl Trampolines {
    pub(super) fn find(version: Version, file: &ObjectFile) -> Option<Self> {
        if version.minor < 12 {
            return None;
        }
        let start = file.symbol("_Py_trampoline_func_start")?.offset?;
        let mut bytes = [0; 2 * ALIGNMENT as usize];
        file.read_at(start, &mut bytes).ok()?;
        let code = bytes.strip_prefix(BRANCH_TARGET).unwrap_or(&bytes);
        let stub = (PYTHON_TRAMPOLINES.iter()).find(|stub| code.starts_with(stub.code))?;
        let prefix = (bytes.len() - code.len()) as u64;
        let len = prefix + stub.code.len() as u64;
        let stride = match version.minor {
            12 => len,
            _ => len.next_multiple_of(ALIGNMENT),
        };
        Some(Self {
            stub,
            prefix,
            stride,
        })
    }

    /// What a trampoline has on the stack at `address`, if one can be there.
    pub fn frame_at(&self, mapping: &Mapping, address: u64, is_return: bool) -> Option<StubFrame> {
        if mapping.module.is_some() || !(mapping.end - mapping.start).is_multiple_of(ARENA_BYTES) {
            return None;
        }
        let offset = match (address - mapping.start) % ARENA_BYTES % self.stride {
            0 => 0,
            offset => offset.checked_sub(self.prefix)?,
        };
        let (_, frame) = (self.stub.instructions.iter()).find(|(start, _)| *start == offset)?;
        (!is_return || offset == self.stub.after_call).then_some(*frame)
    }
}
