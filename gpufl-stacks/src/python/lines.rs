//! `co_linetable`, which maps bytecode to source lines.

use super::Version;

const CODE_UNIT_BYTES: i64 = 2;

/// The line of the instruction at byte offset `instruction`, in a code object with this
/// `co_linetable` and `co_firstlineno`. Before the first instruction it is the first line. It is
/// `None` if the instruction has no line, or if the table is cut short or malformed.
pub fn line_number(
    version: Version,
    table: &[u8],
    first_line: i32,
    instruction: i32,
) -> Option<u32> {
    let mut line = i64::from(first_line);
    let mut end = 0;
    let mut rest = table;
    let next_entry = if version.minor == 10 {
        next_pair
    } else {
        next_location
    };
    while end <= instruction.into() {
        let entry = next_entry(&mut rest)?;
        end += entry.bytes;
        line = line.checked_add(entry.line_delta.unwrap_or(0))?;
        if end > instruction.into() {
            entry.line_delta?;
        }
    }
    line.try_into().ok()
}

/// A run of bytecode.
struct Entry {
    bytes: i64,
    /// `None` if it has no line.
    line_delta: Option<i64>,
}

/// 3.10 has pairs of a length and a signed line delta.
fn next_pair(rest: &mut &[u8]) -> Option<Entry> {
    let [bytes, delta] = *rest.split_off(..2)? else {
        return None;
    };
    Some(Entry {
        bytes: bytes.into(),
        line_delta: (delta as i8 != i8::MIN).then_some((delta as i8).into()),
    })
}

/// From 3.11, an entry's first byte has its top bit set, and holds its form and its length. The
/// bytes that follow have that bit clear, and are mostly columns.
fn next_location(rest: &mut &[u8]) -> Option<Entry> {
    const STARTS_ENTRY: u8 = 0x80;
    let first = *rest
        .split_off_first()
        .filter(|&first| first & STARTS_ENTRY != 0)?;
    let size = rest
        .iter()
        .take_while(|&byte| byte & STARTS_ENTRY == 0)
        .count();
    let body = rest.split_off(..size)?;
    let line_delta = match first >> 3 & 0xf {
        0..=9 => Some(0),
        form @ 10..=12 => Some((form - 10).into()),
        13 | 14 => Some(signed_varint(body)?),
        _ => None,
    };
    Some(Entry {
        bytes: (i64::from(first & 7) + 1) * CODE_UNIT_BYTES,
        line_delta,
    })
}

/// Six bits a byte, low bits first. The lowest is the sign.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    const CONTINUES: u8 = 0x40;
    let last = bytes
        .iter()
        .take(6)
        .position(|byte| byte & CONTINUES == 0)?;
    let value = bytes[..=last]
        .iter()
        .rfold(0, |value, byte| value << 6 | i64::from(byte & 0x3f));
    Some(if value & 1 == 0 {
        value >> 1
    } else {
        -(value >> 1)
    })
}
