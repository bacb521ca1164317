//! What is specific to x86-64: the registers of a probe's arguments, and the syntax of operands.

#[cfg(feature = "trace")]
#[path = "x86_64/operand.rs"]
pub(crate) mod operand;

/// Calls `probe_site!` with the registers of the calling convention, and the options of `asm!`.
#[doc(hidden)]
#[macro_export]
macro_rules! probe_site_with_registers {
    ($($site:tt)*) => {
        $crate::probe_site!(
            $($site)*
            [("rdi" "8@%rdi") ("rsi" " 8@%rsi") ("rdx" " 8@%rdx") ("rcx" " 8@%rcx")
             ("r8" " 8@%r8") ("r9" " 8@%r9")]
            [att_syntax, readonly, preserves_flags]
        )
    };
}
