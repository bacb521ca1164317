//! Gives each code object a key, and sends its parts: the name, the file and the line table. They
//! are read during the walk, since the object may be freed before the agent could read it.

use gpufl_abi::mix;
use gpufl_abi::python::string_state::{self, ASCII, COMPACT};
use gpufl_abi::python::{
    CALLS_MODULE, DIGEST_BYTES, MAX_FRAMES, MAX_STRING_BYTES, NAME_END_BYTES, module_call_end,
};
use gpufl_abi::ring::{Content, MAX_BLOB};

use crate::memory::{self, at_most, copy_user};
use crate::output::{self, NO_ROOM, SENT_OK, UNREADABLE};
use crate::scratch::{NAME_SLOTS, Scratch};

/// The content of a string or a bytes object.
struct Span {
    address: u64,
    len: usize,
    /// Bytes per character.
    width: u32,
}

#[inline(always)]
fn string(scratch: &mut Scratch, object: u64) -> Option<Span> {
    scratch.load(object, usize::from(scratch.walk.layout.string_state) + 4)?;
    let layout = &scratch.walk.layout;
    let state = scratch.word(layout.string_state) >> (layout.string_state_shift % 64);
    let width = string_state::width(state);
    let data = if state & ASCII != 0 {
        layout.string_ascii_data
    } else {
        layout.string_compact_data
    };
    // Only a subclass of `str` keeps its characters elsewhere. Its text is taken to be empty.
    let len = if state & COMPACT != 0 {
        scratch.word(layout.string_length).wrapping_mul(width)
    } else {
        0
    };
    Some(Span {
        address: object + u64::from(data),
        len: (len as usize).min(MAX_STRING_BYTES),
        width: width as u32,
    })
}

#[inline(always)]
fn bytes(scratch: &mut Scratch, object: u64) -> Option<Span> {
    let len: usize = scratch.read(object + u64::from(scratch.walk.layout.bytes_length))?;
    Some(Span {
        address: object + u64::from(scratch.walk.layout.bytes_data),
        len: len.min(MAX_BLOB),
        width: 1,
    })
}

#[inline(always)]
fn span(scratch: &mut Scratch, object: u64, content: u32) -> Option<Span> {
    if content == Content::CodeLines as u32 {
        bytes(scratch, object)
    } else {
        string(scratch, object)
    }
}

/// A hash of the length and the end of one part of a code object, or zero.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn digest_part(scratch: *mut Scratch, object: u64, content: u32) -> u64 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let Some(span) = span(scratch, object, content) else {
        return 0;
    };
    let mut tail = [0u64; DIGEST_BYTES / 8];
    let len = at_most::<DIGEST_BYTES>(span.len);
    let from = span.address + (span.len - len) as u64;
    // SAFETY: `tail` has `DIGEST_BYTES`.
    if !unsafe { copy_user(tail.as_mut_ptr().cast(), from, len) } {
        scratch.note_fault(from, len);
    }
    tail.into_iter().fold(span.len as u64, mix)
}

/// Completes a code object's hash with the low bits of its key, which its name decides.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn with_bits(scratch: *mut Scratch, hash: u64, name: u64) -> u64 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let key = hash << 2 | 1;
    // No process may choose the answer for another.
    let tag = mix(hash, scratch.event.header.pid.into()) << 2 | 1;
    let slot = (tag >> 32) as usize % NAME_SLOTS;
    if scratch.named[slot] & !CALLS_MODULE == tag {
        return key | scratch.named[slot] & CALLS_MODULE;
    }
    let Some(calls_module) = calls_module(scratch, name) else {
        return key;
    };
    let bit = u64::from(calls_module) * CALLS_MODULE;
    scratch.named[slot] = tag | bit;
    key | bit
}

#[inline(always)]
fn calls_module(scratch: &mut Scratch, name: u64) -> Option<bool> {
    let len: usize = scratch.read(name + u64::from(scratch.walk.layout.string_length))?;
    let Some(expected) = module_call_end(len) else {
        return Some(false);
    };
    let end = name + u64::from(scratch.walk.layout.string_ascii_data) + len as u64;
    Some(scratch.read::<u128>(end - NAME_END_BYTES as u64)? == expected)
}

/// The key of the code object at `address`, or zero if that is none.
///
/// A freed code object's address is soon reused, and those of its parts with it. `co_version` tells
/// the two apart. In versions without it, a hash of the name, file and line table does.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn code_key(scratch: *mut Scratch, address: u64) -> u64 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    if scratch
        .load(address, scratch.walk.code_bytes.into())
        .is_none()
    {
        return 0;
    }
    let layout = &scratch.walk.layout;
    if scratch.word(layout.object_type) != layout.code_type_address {
        return 0;
    }
    let key = mix(address, scratch.word(layout.code_first_line) << 32);
    let version = scratch.word(layout.code_version) as u32;
    let has_version = layout.code_version != 0 && version != 0;
    let (name, file, lines) = (
        scratch.word(layout.code_name),
        scratch.word(layout.code_file),
        scratch.word(layout.code_lines),
    );
    if has_version {
        return with_bits(scratch, mix(key, version.into()), name);
    }
    let key = mix(key, digest_part(scratch, name, Content::CodeName as u32));
    let key = mix(key, digest_part(scratch, file, Content::CodeFile as u32));
    let key = mix(key, digest_part(scratch, lines, Content::CodeLines as u32));
    with_bits(scratch, key, name)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_part(
    scratch: *mut Scratch,
    object: u64,
    content: u32,
    key: u64,
    first_line: u32,
) -> u32 {
    let (Some(scratch), Some(kind)) = (memory::checked_mut(scratch), Content::from_raw(content))
    else {
        return NO_ROOM;
    };
    let Some(span) = span(scratch, object, content) else {
        return UNREADABLE;
    };
    let detail = if kind == Content::CodeLines {
        first_line
    } else {
        span.width
    };
    scratch.send(kind, key, detail, span.address, span.len)
}

/// Sends the parts of one frame's code object, if they are new. It returns zero if the ring is full.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_code(scratch: *mut Scratch, index: u32) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let index = at_most::<{ MAX_FRAMES - 1 }>(index as usize);
    let key = scratch.frames[index].code;
    if output::was_sent(&scratch.event.header, Content::CodeName, key)
        || scratch
            .load(
                scratch.code_addresses[index],
                scratch.walk.code_bytes.into(),
            )
            .is_none()
    {
        return 1;
    }
    let layout = &scratch.walk.layout;
    let (name, file, lines) = (
        scratch.word(layout.code_name),
        scratch.word(layout.code_file),
        scratch.word(layout.code_lines),
    );
    let first_line = scratch.word(layout.code_first_line) as u32;
    let results = send_part(scratch, name, Content::CodeName as u32, key, 0)
        | send_part(scratch, file, Content::CodeFile as u32, key, 0)
        | send_part(scratch, lines, Content::CodeLines as u32, key, first_line);
    if results == SENT_OK {
        output::mark_sent(&scratch.event.header, Content::CodeName, key);
    }
    (results & NO_ROOM == 0).into()
}
