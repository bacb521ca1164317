//! A probe's argument specs, such as `-4@%edi 8@-16(%rbp)` or `-4@x0 8@[sp, 16]`.

use crate::arch::operand;
use crate::location::{Base, Location, Register};

/// A spec that this crate cannot read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the probe argument {spec:?} {problem}")]
pub struct ArgumentError {
    spec: String,
    problem: &'static str,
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
        operand::ARGUMENT_REGISTERS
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
    let location = operand::parse(operand)?;
    Ok(Argument {
        size,
        signed,
        float,
        location,
    })
}
