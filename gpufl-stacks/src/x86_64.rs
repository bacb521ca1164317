//! Everything that is specific to x86-64.

use gimli::{Register, Vendor, X86_64};

use crate::stub::{SignalReturn, Stub, StubFrame};

/// The ELF machine whose code can be unwound.
pub(crate) const MACHINE: object::elf::Machine = object::elf::EM_X86_64;

/// Whose extensions unwind tables may use.
pub(crate) const VENDOR: Vendor = Vendor::Default;

/// How many DWARF registers are tracked: the general ones, then the return address.
pub(crate) const REGISTER_COUNT: usize = 17;
pub(crate) const STACK_POINTER: Register = X86_64::RSP;
pub(crate) const FRAME_POINTER: Register = X86_64::RBP;
pub(crate) const INSTRUCTION_POINTER: Register = X86_64::RA;
/// The register in which a call leaves its return address. Here that goes on the stack.
pub(crate) const LINK_REGISTER: Option<Register> = None;
/// The registers that keep their value across a call.
pub(crate) const CALLEE_SAVED: [Register; 6] = [
    X86_64::RBX,
    X86_64::RBP,
    X86_64::R12,
    X86_64::R13,
    X86_64::R14,
    X86_64::R15,
];

/// Whether a saved frame pointer and return address are always the top of their frame.
pub(crate) const RECORD_ENDS_FRAME: bool = true;
/// The alignment of every CFA.
pub(crate) const STACK_ALIGNMENT: u32 = 8;
/// How far the code at a file's entry point may reach, where it has no unwind table.
pub(crate) const ENTRY_CODE_BYTES: u64 = 96;

/// The code that a signal handler returns to, where that has no unwind table. Here it has one.
pub(crate) const SIGNAL_RETURN: Option<SignalReturn> = None;

/// `endbr64`, which starts a function in a build with control-flow protection.
pub(crate) const BRANCH_TARGET: &[u8] = b"\xf3\x0f\x1e\xfa";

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
