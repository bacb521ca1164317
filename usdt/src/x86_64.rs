//! What is specific to x86-64: the probe's instruction, and the names of registers.

/// Expands to a probe site and its `.note.stapsdt` entry.
#[doc(hidden)]
#[macro_export]
macro_rules! probe_site {
    ($provider:ident, $name:ident, $semaphore:ident, $($argument:ident),*) => {
        $crate::probe_site!(
            @assign $provider, $name, $semaphore, [] [] [$($argument)*]
            [("rdi" "8@%rdi") ("rsi" " 8@%rsi") ("rdx" " 8@%rdx") ("rcx" " 8@%rcx")
             ("r8" " 8@%r8") ("r9" " 8@%r9")]
        )
    };
    (@assign $provider:ident, $name:ident, $semaphore:ident, [$($operands:tt)*] [$($specs:tt)*]
     [$argument:ident $($arguments:ident)*] [($register:tt $spec:tt) $($registers:tt)*]) => {
        $crate::probe_site!(
            @assign $provider, $name, $semaphore, [$($operands)* in($register) $argument,]
            [$($specs)* $spec,] [$($arguments)*] [$($registers)*]
        )
    };
    (@assign $provider:ident, $name:ident, $semaphore:ident, [$($operands:tt)*] [$($specs:tt)*]
     [] [$($registers:tt)*]) => {
        // The site is a one-byte nop, and is not marked `nostack`: recent kernels turn a five-byte
        // nop into a call, which overwrites the red zone.
        // SAFETY: the only instruction is a nop; the rest goes to sections that are never run.
        unsafe {
            ::core::arch::asm!(
                "990: nop",
                ".pushsection .note.stapsdt, \"\", \"note\"",
                ".balign 4",
                ".4byte 992f-991f, 994f-993f, 3",
                "991: .asciz \"stapsdt\"",
                "992: .balign 4",
                "993: .8byte 990b",
                ".8byte _.stapsdt.base",
                ".8byte {semaphore}",
                concat!(".asciz \"", stringify!($provider), "\""),
                concat!(".asciz \"", stringify!($name), "\""),
                concat!(".asciz \"", $($specs)* "\""),
                "994: .balign 4",
                ".popsection",
                ".ifndef _.stapsdt.base",
                ".pushsection .stapsdt.base, \"aGR\", \"progbits\", .stapsdt.base, comdat",
                ".weak _.stapsdt.base",
                ".hidden _.stapsdt.base",
                "_.stapsdt.base: .space 1",
                ".size _.stapsdt.base, 1",
                ".popsection",
                ".endif",
                semaphore = sym $semaphore,
                $($operands)*
                options(att_syntax, readonly, preserves_flags),
            )
        }
    };
}
