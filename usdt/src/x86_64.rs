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

/// The general registers by their DWARF number, each with its narrower names.
#[cfg(feature = "trace")]
const REGISTERS: [[&str; 4]; 17] = [
    ["rax", "eax", "ax", "al"],
    ["rdx", "edx", "dx", "dl"],
    ["rcx", "ecx", "cx", "cl"],
    ["rbx", "ebx", "bx", "bl"],
    ["rsi", "esi", "si", "sil"],
    ["rdi", "edi", "di", "dil"],
    ["rbp", "ebp", "bp", "bpl"],
    ["rsp", "esp", "sp", "spl"],
    ["r8", "r8d", "r8w", "r8b"],
    ["r9", "r9d", "r9w", "r9b"],
    ["r10", "r10d", "r10w", "r10b"],
    ["r11", "r11d", "r11w", "r11b"],
    ["r12", "r12d", "r12w", "r12b"],
    ["r13", "r13d", "r13w", "r13b"],
    ["r14", "r14d", "r14w", "r14b"],
    ["r15", "r15d", "r15w", "r15b"],
    ["rip", "eip", "ip", "ip"],
];

/// The registers of a function's first arguments, by their DWARF number.
#[cfg(feature = "trace")]
pub(crate) const ARGUMENT_REGISTERS: [u16; 6] = [5, 4, 1, 2, 8, 9];

/// The DWARF number of the instruction pointer.
#[cfg(feature = "trace")]
pub(crate) const INSTRUCTION_POINTER: u16 = 16;

/// The DWARF number of a register, and how many bits above its lowest the named part starts.
#[cfg(feature = "trace")]
pub(crate) fn register(name: &str) -> Option<(u16, u8)> {
    const FIRST_VECTOR: u16 = 17;
    if let Some(number) = name.strip_prefix("xmm") {
        return number
            .parse()
            .ok()
            .filter(|&n: &u16| n < 16)
            .map(|n| (FIRST_VECTOR + n, 0));
    }
    if let Some(number) = ["ah", "dh", "ch", "bh"]
        .iter()
        .position(|&high| high == name)
    {
        return Some((number as u16, 8));
    }
    let number = REGISTERS.iter().position(|names| names.contains(&name))?;
    Some((number as u16, 0))
}
