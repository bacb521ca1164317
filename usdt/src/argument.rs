//! A probe's argument specs, such as `-4@%edi 8@-16(%rbp)`.

use crate::x86_64;

/// A spec that this crate cannot read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the probe argument {spec:?} {problem}")]
pub struct ArgumentError {
    spec: String,
    problem: &'static str,
}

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

/// One argument of a probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Argument {
    /// Its size in bytes.
    pub size: u8,
    /// Whether it is a signed integer.
    pub signed: bool,
    /// Whether it is a floating-point number.
    pub float: bool,
    /// Where it is.
    pub location: Location,
}

impl Argument {
    /// Whether it is a whole register, and the one in which a function takes argument `position`.
    pub fn is_in_call_register(&self, position: usize) -> bool {
        x86_64::ARGUMENT_REGISTERS
            .get(position)
            .is_some_and(|&number| {
                self.size == 8 && self.location == Location::Register(Register { number, shift: 0 })
            })
    }

    /// Its value, extended to 64 bits. `register` takes a DWARF number, `memory` an address and a
    /// size, and `symbol` a name. It is `None` when one of them has no answer.
    pub fn decode(
        &self,
        register: impl Fn(u16) -> Option<u64>,
        memory: impl FnOnce(u64, u8) -> Option<u64>,
        symbol: impl FnOnce(&str) -> Option<u64>,
    ) -> Option<u64> {
        let read = |part: &Register| register(part.number)?.checked_shr(part.shift.into());
        let raw = match &self.location {
            Location::Constant(value) => *value as u64,
            Location::Register(part) => read(part)?,
            Location::Memory {
                base,
                offset,
                index,
            } => {
                let base = match base {
                    Base::Zero => 0,
                    Base::Register(part) => read(part)?,
                    Base::Symbol(name, part) => {
                        symbol(name)?.wrapping_add(part.as_ref().map_or(Some(0), read)?)
                    }
                };
                let scaled = index.map_or(Some(0), |(part, scale)| {
                    Some(read(&part)?.wrapping_mul(scale.into()))
                })?;
                memory(
                    base.wrapping_add_signed(*offset).wrapping_add(scaled),
                    self.size,
                )?
            }
        };
        let unused = 64 - 8 * u32::from(self.size.clamp(1, 8));
        Some(if self.signed {
            ((raw << unused) as i64 >> unused) as u64
        } else {
            raw << unused >> unused
        })
    }
}

/// Parses the specs of one probe.
pub fn parse_arguments(specs: &str) -> Result<Vec<Argument>, ArgumentError> {
    let parse = |spec: &str| {
        argument(spec).map_err(|problem| ArgumentError {
            spec: spec.into(),
            problem,
        })
    };
    // Some assemblers write a space after each comma of an address.
    specs
        .replace(", ", ",")
        .split_whitespace()
        .map(parse)
        .collect()
}

fn argument(spec: &str) -> Result<Argument, &'static str> {
    // The first version of the format had no sizes.
    let (size, operand) = spec.split_once('@').unwrap_or(("8", spec));
    let (float, size) = size
        .strip_suffix('f')
        .map_or((false, size), |size| (true, size));
    let (signed, size) = size
        .strip_prefix('-')
        .map_or((false, size), |size| (true, size));
    let Ok(size @ (1 | 2 | 4 | 8)) = size.parse() else {
        return Err("has a size other than 1, 2, 4 or 8");
    };
    let location = if let Some(constant) = operand.strip_prefix('$') {
        Location::Constant(number(constant).ok_or("has a constant that is not a number")?)
    } else if operand.starts_with('%') {
        Location::Register(register(operand)?)
    } else {
        address(operand)?
    };
    Ok(Argument {
        size,
        signed,
        float,
        location,
    })
}

fn register(text: &str) -> Result<Register, &'static str> {
    let (number, shift) = text
        .strip_prefix('%')
        .and_then(x86_64::register)
        .ok_or("names an unknown register")?;
    Ok(Register { number, shift })
}

fn number(text: &str) -> Option<i64> {
    let (negative, digits) = text
        .strip_prefix('-')
        .map_or((false, text), |digits| (true, digits));
    let magnitude = digits
        .strip_prefix("0x")
        .map_or_else(|| digits.parse(), |hex| u64::from_str_radix(hex, 16));
    magnitude.ok().map(|value| if negative { value.wrapping_neg() } else { value } as i64)
}

/// Parses `displacement(base,index,scale)`, where any part may be missing.
fn address(operand: &str) -> Result<Location, &'static str> {
    let (displacement, inner) = match operand.split_once('(') {
        Some((before, rest)) => (
            before,
            rest.strip_suffix(')')
                .ok_or("has an unclosed parenthesis")?,
        ),
        None => (operand, ""),
    };
    let optional = |text: &str| (!text.is_empty()).then(|| register(text)).transpose();
    let (base, index) = match inner.split(',').collect::<Vec<_>>()[..] {
        [""] if displacement.is_empty() => return Err("has no operand"),
        [base] => (optional(base)?, None),
        [base, index] => (optional(base)?, Some((register(index)?, 1))),
        [base, index, scale @ ("1" | "2" | "4" | "8")] => (
            optional(base)?,
            Some((register(index)?, scale.as_bytes()[0] - b'0')),
        ),
        _ => return Err("has a scale other than 1, 2, 4 or 8"),
    };
    let (symbol, offset) =
        split_displacement(displacement).ok_or("has an offset that is not a number or a symbol")?;
    let base = match symbol {
        // The assembler makes `symbol(%rip)` mean the symbol itself.
        Some(name) => Base::Symbol(
            name.into(),
            base.filter(|part| part.number != x86_64::INSTRUCTION_POINTER),
        ),
        None => base.map_or(Base::Zero, Base::Register),
    };
    Ok(Location::Memory {
        base,
        offset,
        index,
    })
}

/// Splits a sum of numbers and at most one symbol.
fn split_displacement(text: &str) -> Option<(Option<&str>, i64)> {
    let (mut symbol, mut offset, mut rest) = (None, 0i64, text);
    while !rest.is_empty() {
        let end = rest
            .match_indices(['+', '-'])
            .find(|(at, _)| *at > 0)
            .map_or(rest.len(), |(at, _)| at);
        let term = rest[..end].trim_start_matches('+');
        rest = &rest[end..];
        if let Some(value) = number(term) {
            offset = offset.wrapping_add(value);
        } else if !term.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_' || c == '.')
            || symbol.replace(term).is_some()
        {
            return None;
        }
    }
    Some((symbol, offset))
}
