//! Everything that is specific to x86-64.

use gimli::{Register, X86_64};

/// The ELF machine whose code can be unwound.
pub(crate) const MACHINE: object::elf::Machine = object::elf::EM_X86_64;

/// How many DWARF registers are tracked: the general ones, then the return address.
pub(crate) const REGISTER_COUNT: usize = 17;
pub(crate) const STACK_POINTER: Register = X86_64::RSP;
pub(crate) const FRAME_POINTER: Register = X86_64::RBP;
pub(crate) const INSTRUCTION_POINTER: Register = X86_64::RA;
/// The registers that keep their value across a call.
pub(crate) const CALLEE_SAVED: [Register; 6] = [
    X86_64::RBX,
    X86_64::RBP,
    X86_64::R12,
    X86_64::R13,
    X86_64::R14,
    X86_64::R15,
];

/// After `push rbp; mov rbp, rsp`: the CFA's offset from the frame pointer.
pub(crate) const FRAME_RECORD_BYTES: i64 = 16;
/// The saved frame pointer's offset from the CFA.
pub(crate) const SAVED_FRAME_POINTER: i64 = -16;
/// The return address's offset from the CFA.
pub(crate) const SAVED_RETURN_ADDRESS: i64 = -8;
/// The alignment of every CFA.
pub(crate) const STACK_ALIGNMENT: u32 = 8;
/// How far the code at a file's entry point may reach, where it has no unwind table.
pub(crate) const ENTRY_CODE_BYTES: u64 = 96;

/// The registers that unwinding starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers {
    /// The instruction pointer.
    pub ip: u64,
    /// The stack pointer.
    pub sp: u64,
    /// The frame pointer register, whatever it holds.
    pub bp: u64,
}
