//! What is specific to arm64: the registers of a probe's arguments, and the syntax of operands.

#[cfg(feature = "trace")]
#[path = "aarch64/operand.rs"]
pub(crate) mod operand;

/// Calls `probe_site!` with the registers of the calling convention, and the options of `asm!`.
#[doc(hidden)]
#[macro_export]
macro_rules! probe_site_with_registers {
    ($($site:tt)*) => {
        $crate::probe_site!(
            $($site)*
            [("x0" "8@x0") ("x1" " 8@x1") ("x2" " 8@x2") ("x3" " 8@x3") ("x4" " 8@x4") ("x5" " 8@x5")]
            [readonly, preserves_flags]
        )
    };
}
