//! The model's lines behind a JAX kernel. XLA gives them as a registered string in a range's payload.
//!
//! A program's range holds the frames that all its operations share, one to a line. An operation's
//! range holds the rest as a tree, with a dash for each level, since a fusion has several operations.

use std::ffi::CStr;

use cupti_sys::nvtx::{self as sys, PayloadData, SchemaAttributes};

use super::names::Handle;

pub const DOMAIN: &[u8] = b"TSL";
/// The most bytes of frames that are kept, so that those of both ranges fit in a `RangePath`.
const MAX_FRAME_BYTES: usize = 700;
/// A schema's id is this plus the offset of the frames in its payload. So no schema is remembered.
const FIRST_SCHEMA: u64 = 1 << 40;

/// The id for a schema that has frames.
///
/// # Safety
/// `attributes` must be null, or what NVTX's header asks of the program.
pub unsafe fn schema_id(attributes: *const SchemaAttributes) -> Option<u64> {
    // SAFETY: by the caller's promise. The mask says which fields are set.
    unsafe {
        let schema = attributes.as_ref()?;
        let fields = sys::SCHEMA_HAS_ENTRIES | sys::SCHEMA_HAS_COUNT;
        (schema.field_mask & fields == fields).then_some(())?;
        let entries =
            (0..schema.count).map_while(|index| schema.entries.wrapping_add(index).as_ref());
        let mut strings =
            entries.filter(|it| it.kind == sys::ENTRY_REGISTERED && !it.name.is_null());
        let names = [c"Source locations", c"Common source locations"];
        let entry = strings.find(|it| names.contains(&CStr::from_ptr(it.name)))?;
        // An offset of zero would have to be worked out from the entries before it.
        (entry.offset != 0).then(|| FIRST_SCHEMA + u64::from(entry.offset as u16))
    }
}

/// The frames in an event's payload, or nothing.
///
/// # Safety
/// `data` must be null, or what NVTX's header asks of the program.
pub unsafe fn frames(data: *const PayloadData) -> Option<&'static [u8]> {
    // SAFETY: by the caller's promise, and the payload is read only within its size.
    unsafe {
        let data = data.as_ref().filter(|data| !data.payload.is_null())?;
        let offset = u16::try_from(data.schema.checked_sub(FIRST_SCHEMA)?)
            .ok()?
            .into();
        (offset + size_of::<Handle>() <= data.size).then_some(())?;
        Some(
            data.payload
                .byte_add(offset)
                .cast::<Handle>()
                .read_unaligned()
                .text(),
        )
    }
}

/// What is worth keeping of a string that XLA registers. It also registers the text of each
/// instruction, which would use up the room for names.
pub fn shorten(text: &[u8]) -> &[u8] {
    let Some(frames) = text.strip_prefix(b"\n") else {
        return if is_instruction(text) { b"" } else { text };
    };
    if is_instruction(frames) {
        return b"";
    }
    // The first operation of a fusion stands for it.
    let lines = frames.split_inclusive(|&byte| byte == b'\n').enumerate();
    let first = lines.take_while(|(index, line)| {
        let level = line.iter().take_while(|&&byte| byte == b'-').count();
        level == 0 || level == index + 1
    });
    let mut frames = &frames[..first.map(|(_, line)| line.len()).sum()];
    while frames.len() > MAX_FRAME_BYTES {
        frames = frames
            .splitn(2, |&byte| byte == b'\n')
            .nth(1)
            .unwrap_or_default();
    }
    frames
}

fn is_instruction(text: &[u8]) -> bool {
    text.windows(3).any(|part| part == b" = ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_innermost_frames_of_the_first_operation_are_kept() {
        let fusion = b"\n- a.py:1[f]\n-- a.py:7:4[g] add\n-- a.py:8[g] mul\n--- b.py:2[h]\n";
        assert_eq!(shorten(fusion), b"- a.py:1[f]\n-- a.py:7:4[g] add\n");
        let deep = format!("\n{}b.py:2[last]\n", "a.py:1[f]\n".repeat(500));
        let kept = shorten(deep.as_bytes());
        assert!(
            kept.len() <= MAX_FRAME_BYTES
                && kept.starts_with(b"a.py")
                && kept.ends_with(b"[last]\n")
        );
        assert_eq!(shorten(b"Thunk:#hlo_op=add#"), b"Thunk:#hlo_op=add#");
        assert_eq!(
            [
                shorten(b"add = f32[8] add(x, y)"),
                shorten(b"\nfused {\n  x = f32[8]")
            ],
            [b""; 2]
        );
    }
}
