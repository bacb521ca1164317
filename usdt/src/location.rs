//! Where a probe's argument is.

/// A register, or a part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register {
    /// Its DWARF number.
    pub number: u16,
    /// How many bits above the lowest the part starts.
    pub shift: u8,
}

/// What an address counts from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Base {
    /// Nothing.
    Zero,
    /// A register.
    Register(Register),
    /// A symbol of the probe's file, and perhaps a register too.
    Symbol(String, Option<Register>),
}

/// Where an argument is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// In the spec itself.
    Constant(i64),
    /// In a register.
    Register(Register),
    /// In memory, at `base + offset + index × scale`.
    Memory {
        /// The base.
        base: Base,
        /// The offset.
        offset: i64,
        /// The index and its scale.
        index: Option<(Register, u8)>,
    },
}

/// A decimal or hexadecimal number, as assemblers write it.
pub(crate) fn number(text: &str) -> Option<i64> {
    let (negative, digits) = text
        .strip_prefix('-')
        .map_or((false, text), |digits| (true, digits));
    let magnitude = digits
        .strip_prefix("0x")
        .map_or_else(|| digits.parse(), |hex| u64::from_str_radix(hex, 16));
    magnitude.ok().map(|value| if negative { value.wrapping_neg() } else { value } as i64)
}
