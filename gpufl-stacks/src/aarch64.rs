//! Everything that is specific to arm64.

use gimli::{AArch64, Register, Vendor};

use crate::stub::{SignalReturn, Stub, StubFrame};

/// The ELF machine whose code can be unwound.
pub(crate) const MACHINE: object::elf::Machine = object::elf::EM_AARCH64;

/// Whose extensions unwind tables may use. Arm's say where a return address is signed.
pub(crate) const VENDOR: Vendor = Vendor::AArch64;

/// How many DWARF registers are tracked: the general ones, then the stack and instruction pointers.
pub(crate) const REGISTER_COUNT: usize = 33;
pub(crate) const STACK_POINTER: Register = AArch64::SP;
pub(crate) const FRAME_POINTER: Register = AArch64::X29;
pub(crate) const INSTRUCTION_POINTER: Register = AArch64::PC;
/// The register in which a call leaves its return address.
pub(crate) const LINK_REGISTER: Option<Register> = Some(AArch64::X30);
/// The registers that keep their value across a call.
pub(crate) const CALLEE_SAVED: [Register; 11] = [
    AArch64::X19,
    AArch64::X20,
    AArch64::X21,
    AArch64::X22,
    AArch64::X23,
    AArch64::X24,
    AArch64::X25,
    AArch64::X26,
    AArch64::X27,
    AArch64::X28,
    AArch64::X29,
];

/// Whether a saved frame pointer and return address are always the top of their frame. GCC puts them
/// at the bottom.
pub(crate) const RECORD_ENDS_FRAME: bool = false;
/// The alignment of every saved frame pointer.
pub(crate) const STACK_ALIGNMENT: u32 = 8;
/// How far the code at a file's entry point may reach, where it has no unwind table.
pub(crate) const ENTRY_CODE_BYTES: u64 = 96;

/// The code that a signal handler returns to, which has no unwind table in the vDSO.
pub(crate) const SIGNAL_RETURN: Option<SignalReturn> = Some(SignalReturn {
    // mov x8, SYS_rt_sigreturn; svc 0
    code: *b"\x68\x11\x80\xd2\x01\x00\x00\xd4",
    // A `siginfo_t`, then a `ucontext_t` up to its `regs`.
    registers: 128 + 184,
});

/// `bti c`, which starts a function in a build with branch protection.
pub(crate) const BRANCH_TARGET: &[u8] = b"\x5f\x24\x03\xd5";

/// The forms of CPython's `_Py_trampoline_func_start`.
pub(crate) static PYTHON_TRAMPOLINES: [Stub; 1] = {
    use StubFrame::{Empty, FramePointer};
    [Stub {
        // stp x29, x30, [sp, -16]!; mov x29, sp; blr x3; ldp x29, x30, [sp], 16; ret
        code: b"\xfd\x7b\xbf\xa9\xfd\x03\x00\x91\x60\x00\x3f\xd6\xfd\x7b\xc1\xa8\xc0\x03\x5f\xd6",
        instructions: &[
            (0, Empty),
            (4, FramePointer),
            (8, FramePointer),
            (12, FramePointer),
            (16, Empty),
        ],
        after_call: 12,
    }]
};
