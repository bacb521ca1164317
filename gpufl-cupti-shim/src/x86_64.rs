//! What is specific to x86-64: the registers, and some instructions.

use std::ffi::c_int;

use gpufl_abi::call::Registers;

/// `R_X86_64_64`, `R_X86_64_GLOB_DAT` and `R_X86_64_JUMP_SLOT`, which each store a symbol's address.
pub const POINTER_RELOCATIONS: [u32; 3] = [1, 6, 7];

/// The calling function's registers. They serve for unwinding until it returns.
#[inline(always)]
pub fn registers() -> Registers {
    let (ip, sp, fp);
    // SAFETY: it only copies registers. Without `nostack`, the function's frame is set up by then.
    unsafe {
        std::arch::asm!(
            "mov rcx, rbp",
            "lea rax, [rip]",
            "mov rdx, rsp",
            out("rcx") fp,
            out("rax") ip,
            out("rdx") sp,
            options(nomem, preserves_flags),
        );
    }
    Registers { ip, sp, fp }
}

/// The registers of the code that a signal interrupted.
pub fn interrupted(context: &libc::ucontext_t) -> Registers {
    let register = |index: c_int| context.uc_mcontext.gregs[index as usize] as u64;
    Registers {
        ip: register(libc::REG_RIP),
        sp: register(libc::REG_RSP),
        fp: register(libc::REG_RBP),
    }
}

/// There is none.
pub fn link_register(_: &libc::ucontext_t) -> u64 {
    0
}

/// The instruction that jumps to a symbol.
macro_rules! jump {
    () => {
        "jmp"
    };
}
pub(crate) use jump;

/// Defines a stand-in for any function whose arguments are all integers. It calls `$on_entry` with its
/// caller's [`Registers`], as if that were still in the call instruction, and jumps to the result.
macro_rules! entry_stub {
    ($name:ident, $on_entry:ident) => {
        #[unsafe(naked)]
        extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "endbr64",
                "mov rax, [rsp]; dec rax",
                "lea r11, [rsp + 8]",
                ".irp register, rdi, rsi, rdx, rcx, r8, r9, rbp, r11, rax",
                r"push \register; .cfi_adjust_cfa_offset 8",
                ".endr",
                "mov rdi, rsp",
                "call {}",
                "add rsp, 24; .cfi_adjust_cfa_offset -24",
                ".irp register, r9, r8, rcx, rdx, rsi, rdi",
                r"pop \register; .cfi_adjust_cfa_offset -8",
                ".endr",
                "jmp rax",
                ".cfi_endproc",
                sym $on_entry,
            )
        }
    };
}
pub(crate) use entry_stub;
