//! Declaring and firing probes.

use core::sync::atomic::{AtomicU16, Ordering};

/// A counter that the kernel raises in this process while a tracer is attached to the probe.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Semaphore(AtomicU16);

impl Semaphore {
    /// A semaphore that nobody has raised.
    pub const fn new() -> Self {
        Self(AtomicU16::new(0))
    }

    /// Whether any tracer is attached.
    #[inline]
    pub fn is_raised(&self) -> bool {
        // The kernel writes this memory behind the compiler's back, so the read must be volatile:
        // LLVM folds an atomic load from a static that nothing in the program stores to.
        // SAFETY: the pointer comes from a live reference, and aligned 16-bit reads do not tear.
        let count = unsafe { self.0.as_ptr().read_volatile() };
        if count != 0 {
            // A tracer may have written settings before it attached.
            core::sync::atomic::fence(Ordering::Acquire);
        }
        count != 0
    }
}

/// Declares a probe with up to six integer arguments, as a module with `enabled()` and `fire(..)`.
///
/// The probe has one site, and its arguments are in the registers of the C calling convention, so
/// an eBPF program reads them as it would read a function's.
///
/// ```
/// usdt::probe!(pub demo:request(id, bytes));
///
/// if request::enabled() {
///     request::fire(7, 512);
/// }
/// ```
///
/// Link with `-Wl,-z,separate-loadable-segments` when the linker is lld. Without it, `.probes` may
/// share a file page with another segment, and the kernel then raises the wrong copy.
#[macro_export]
macro_rules! probe {
    ($(#[$attribute:meta])* $visibility:vis $provider:ident : $name:ident ($($argument:ident),*)) => {
        $(#[$attribute])*
        $visibility mod $name {
            #[unsafe(link_section = ".probes")]
            #[used]
            static SEMAPHORE: $crate::Semaphore = $crate::Semaphore::new();

            /// Whether a tracer is attached.
            #[inline]
            pub fn enabled() -> bool {
                SEMAPHORE.is_raised()
            }

            /// Fires the probe. It costs a call and a `nop` while no tracer is attached.
            #[inline(never)]
            pub fn fire($($argument: usize),*) {
                $crate::probe_site_with_registers!($provider, $name, SEMAPHORE, [] [] [$($argument)*]);
            }
        }
    };
}

/// Gives each argument a register, and expands to a probe site and its `.note.stapsdt` entry.
#[doc(hidden)]
#[macro_export]
macro_rules! probe_site {
    ($provider:ident, $name:ident, $semaphore:ident, [$($operands:tt)*] [$($specs:tt)*]
     [$argument:ident $($arguments:ident)*] [($register:tt $spec:tt) $($registers:tt)*] $options:tt) => {
        $crate::probe_site!(
            $provider, $name, $semaphore, [$($operands)* in($register) $argument,]
            [$($specs)* $spec,] [$($arguments)*] [$($registers)*] $options
        )
    };
    ($provider:ident, $name:ident, $semaphore:ident, [$($operands:tt)*] [$($specs:tt)*]
     [] $registers:tt [$($options:tt)*]) => {
        // The site is the shortest nop, and is not marked `nostack`: recent kernels turn x86-64's
        // five-byte nop into a call, which overwrites the red zone.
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
                options($($options)*),
            )
        }
    };
}
