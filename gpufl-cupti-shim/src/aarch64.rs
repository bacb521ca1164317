//! What is specific to arm64: the registers, and some instructions.

use gpufl_abi::call::Registers;

/// `R_AARCH64_ABS64`, `R_AARCH64_GLOB_DAT` and `R_AARCH64_JUMP_SLOT`, which each store a symbol's address.
pub const POINTER_RELOCATIONS: [u32; 3] = [257, 1025, 1026];

/// The calling function's registers. They serve for unwinding until it returns.
#[inline(always)]
pub fn registers() -> Registers {
    let (ip, sp, fp);
    // SAFETY: it only copies registers. It claims to overwrite the link register, so the function has
    // put its return address on the stack by then.
    unsafe {
        std::arch::asm!(
            "mov x0, x29",
            "adr x1, .",
            "mov x2, sp",
            out("x0") fp,
            out("x1") ip,
            out("x2") sp,
            out("x30") _,
            options(nomem, preserves_flags),
        );
    }
    Registers { ip, sp, fp }
}

/// The registers of the code that a signal interrupted.
pub fn interrupted(context: &libc::ucontext_t) -> Registers {
    Registers {
        ip: context.uc_mcontext.pc,
        sp: context.uc_mcontext.sp,
        fp: context.uc_mcontext.regs[29],
    }
}

/// The link register of that code.
pub fn link_register(context: &libc::ucontext_t) -> u64 {
    context.uc_mcontext.regs[30]
}

/// The instruction that jumps to a symbol.
macro_rules! jump {
    () => {
        "b"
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
                "bti c",
                "stp x29, x30, [sp, -112]!",
                ".cfi_def_cfa_offset 112; .cfi_offset x29, -112; .cfi_offset x30, -104",
                "stp x0, x1, [sp, 16]; stp x2, x3, [sp, 32]",
                "stp x4, x5, [sp, 48]; stp x6, x7, [sp, 64]",
                "sub x9, x30, 1",
                "add x10, sp, 112",
                // x8 says where a returned object goes.
                "stp x8, x9, [sp, 80]; stp x10, x29, [sp, 96]",
                "mov x29, sp",
                "add x0, sp, 88",
                "bl {}",
                // A function's landing pad accepts a jump only through x16 or x17.
                "mov x16, x0",
                "ldp x0, x1, [sp, 16]; ldp x2, x3, [sp, 32]",
                "ldp x4, x5, [sp, 48]; ldp x6, x7, [sp, 64]",
                "ldr x8, [sp, 80]",
                "ldp x29, x30, [sp], 112",
                ".cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30",
                "br x16",
                ".cfi_endproc",
                sym $on_entry,
            )
        }
    };
}
pub(crate) use entry_stub;
