//! Operands in Arm's syntax, such as `x0` or `[sp, 16]`.

use crate::location::{Base, Location, Register, number};

/// The registers of a function's first arguments, by their DWARF number.
pub(crate) const ARGUMENT_REGISTERS: [u16; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

const STACK_POINTER: u16 = 31;
const FIRST_VECTOR: u16 = 64;

pub(crate) fn parse(operand: &str) -> Result<Location, &'static str> {
    if let Some(inner) = operand.strip_prefix('[') {
        return address(inner.strip_suffix(']').ok_or("has an unclosed bracket")?);
    }
    match (operand, immediate(operand)) {
        ("", _) => Err("has no operand"),
        ("xzr" | "wzr", _) => Ok(Location::Constant(0)),
        (_, Some(constant)) => Ok(Location::Constant(constant)),
        _ => register(operand).map(Location::Register),
    }
}

/// GCC leaves the `#` out.
fn immediate(text: &str) -> Option<i64> {
    number(text.strip_prefix('#').unwrap_or(text))
}

fn register(name: &str) -> Result<Register, &'static str> {
    let numbered = |kinds: &[char], count: u16| {
        let index = name.strip_prefix(kinds)?.parse().ok()?;
        (index < count).then_some(index)
    };
    let number = (name == "sp")
        .then_some(STACK_POINTER)
        .or_else(|| numbered(&['x', 'w'], 31))
        .or_else(|| Some(FIRST_VECTOR + numbered(&['v', 'd', 's'], 32)?))
        .ok_or("names an unknown register")?;
    Ok(Register { number, shift: 0 })
}

/// Parses `base`, `base,offset` or `base,index`.
fn address(inner: &str) -> Result<Location, &'static str> {
    let (base, rest) = inner.split_once(',').unwrap_or((inner, "0"));
    let base = Base::Register(register(base)?);
    let (offset, index) = match (immediate(rest), register(rest)) {
        (Some(offset), _) => (offset, None),
        (None, Ok(index)) if rest.starts_with('x') => (0, Some((index, 1))),
        _ => return Err("has an offset that is not a number or a register"),
    };
    Ok(Location::Memory {
        base,
        offset,
        index,
    })
}
