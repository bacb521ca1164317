//! Operands in AT&T's syntax, such as `%edi` or `-16(%rbp)`.

use crate::location::{Base, Location, Register, number};

/// The general registers by their DWARF number, each with its narrower names.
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
pub(crate) const ARGUMENT_REGISTERS: [u16; 6] = [5, 4, 1, 2, 8, 9];

/// The DWARF number of the instruction pointer.
const INSTRUCTION_POINTER: u16 = 16;

/// The DWARF number of a register, and how many bits above its lowest the named part starts.
fn register_named(name: &str) -> Option<(u16, u8)> {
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

pub(crate) fn parse(operand: &str) -> Result<Location, &'static str> {
    if let Some(constant) = operand.strip_prefix('$') {
        let constant = number(constant).ok_or("has a constant that is not a number")?;
        Ok(Location::Constant(constant))
    } else if operand.starts_with('%') {
        register(operand).map(Location::Register)
    } else {
        address(operand)
    }
}

fn register(text: &str) -> Result<Register, &'static str> {
    let (number, shift) = text
        .strip_prefix('%')
        .and_then(register_named)
        .ok_or("names an unknown register")?;
    Ok(Register { number, shift })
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
            base.filter(|part| part.number != INSTRUCTION_POINTER),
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
