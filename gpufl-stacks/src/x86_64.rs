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

/// `endbr64`, which starts a function in a build with control-flow protection.
pub(crate) const BRANCH_TARGET: &[u8] = b"\xf3\x0f\x1e\xfa";

/// A function that makes one call, and is known by its bytes.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Stub {
    pub code: &'static [u8],
    /// The offset of each instruction, and the frame before it runs.
    pub instructions: &'static [(u64, StubFrame)],
    /// The offset that the call returns to.
    pub after_call: u64,
}

/// What a [`Stub`] has on the stack, below its return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StubFrame {
    Empty,
    Padding,
    FramePointer,
}

/// The forms of CPython's `_Py_trampoline_func_start`.
pub(crate) static PYTHON_TRAMPOLINES: [Stub; 2] = {
    use StubFrame::{Empty, FramePointer, Padding};
    [
        Stub {
            // sub rsp, 8; call rcx; add rsp, 8; ret
            code: b"\x48\x83\xec\x08\xff\xd1\x48\x83\xc4\x08\xc3",
            instructions: &[(0, Empty), (4, Padding), (6, Padding), (10, Empty)],
            after_call: 6,
        },
        Stub {
            // push rbp; mov rbp, rsp; call rcx; pop rbp; ret
            code: b"\x55\x48\x89\xe5\xff\xd1\x5d\xc3",
            instructions: &[
                (0, Empty),
                (1, FramePointer),
                (4, FramePointer),
                (6, FramePointer),
                (7, Empty),
            ],
            after_call: 6,
        },
    ]
};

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
