//! Where each version keeps its fields, on 64-bit Linux. The tests compare every number with the
//! headers of real interpreters.
//!
//! Here `interpreters_address` is still an offset from `_PyRuntime`.

use super::{Layout, OBJECT_BYTES, Style, TLBC_BEFORE_INSTRUCTIONS, Unsupported, Version};

/// The layout of a version that does not describe itself.
pub(super) fn from_table(version: Version) -> Result<Layout, Unsupported> {
    let common = Layout {
        interpreter_next: 0,
        thread_next: 8,
        string_length: 16,
        string_state: 32,
        string_ascii_data: 48,
        string_compact_data: 72,
        bytes_length: 16,
        bytes_data: 32,
        object_type: 8,
        ..Layout::default()
    };
    Ok(match version.minor {
        10 => Layout {
            style: Style::CFramePerFrame as u8,
            interpreters_address: 32,
            interpreter_threads: 8,
            thread_id: 176,
            thread_frame: 24,
            thread_cframe: 48,
            cframe_previous: 8,
            frame_previous: 24,
            frame_code: 32,
            frame_instruction: 96,
            frame_locals: 352,
            code_name: 112,
            code_file: 104,
            code_lines: 120,
            code_first_line: 40,
            ..common
        },
        11 => Layout {
            style: Style::EntryFlag as u8,
            interpreters_address: 40,
            interpreter_threads: 16,
            thread_id: 152,
            thread_cframe: 56,
            cframe_frame: 8,
            cframe_previous: 16,
            frame_previous: 48,
            frame_code: 32,
            frame_instruction: 56,
            frame_marker: 68,
            frame_locals: 72,
            code_name: 128,
            code_file: 112,
            code_lines: 136,
            code_first_line: 72,
            code_instructions: 184,
            ..common
        },
        12 => Layout {
            style: Style::EntryFrameViaCFrame as u8,
            entry_marker: ENTRY_MARKER,
            interpreters_address: 40,
            interpreter_threads: 72,
            thread_id: 136,
            thread_cframe: 56,
            cframe_frame: 0,
            cframe_previous: 8,
            frame_previous: 8,
            frame_code: 0,
            frame_instruction: 56,
            frame_marker: 70,
            frame_locals: 72,
            code_name: 128,
            code_file: 112,
            code_lines: 136,
            code_first_line: 68,
            code_version: 92,
            code_instructions: 192,
            string_ascii_data: 40,
            string_compact_data: 56,
            ..common
        },
        _ => return Err(Unsupported::Version(version)),
    })
}

/// `FRAME_OWNED_BY_CSTACK`, and from 3.14 `FRAME_OWNED_BY_INTERPRETER`.
const ENTRY_MARKER: u8 = 3;
/// `_Py_DebugOffsets` omits `co_version`, which lies this far after `co_firstlineno`.
const FIRST_LINE_TO_VERSION: u16 = 24;
/// It also omits `PyCompactUnicodeObject`, which adds this much to `PyASCIIObject`.
const COMPACT_STRING_EXTRA: u16 = 16;
/// With thread-local bytecode, a string's `interned` also grows from two bits to a byte.
const WIDE_INTERNED_SHIFT: u8 = 6;
const COOKIE: u64 = u64::from_le_bytes(*b"xdebugpy");
const WORDS: usize = 96;
const FREE_THREADED: usize = 2;
const RUNTIME: usize = 3;
const INTERPRETER: usize = 6;

/// `_Py_DebugOffsets` is an array of words, in groups whose lengths change with each minor version.
/// These are the words at which groups start.
struct Groups {
    thread: usize,
    /// The place of `thread_id` in that group.
    thread_id: usize,
    frame: usize,
    code: usize,
    object: usize,
    bytes: usize,
    string: usize,
}

/// The layout that `_PyRuntime` starts with.
pub(super) fn from_debug_offsets(
    version: Version,
    read: impl FnOnce(&mut [u8]) -> Option<()>,
) -> Result<Layout, Unsupported> {
    let groups = match version.minor {
        13 => Groups {
            thread: 19,
            thread_id: 5,
            frame: 28,
            code: 34,
            object: 44,
            bytes: 64,
            string: 67,
        },
        14 => Groups {
            thread: 22,
            thread_id: 5,
            frame: 31,
            code: 39,
            object: 50,
            bytes: 74,
            string: 77,
        },
        15 => Groups {
            thread: 22,
            thread_id: 8,
            frame: 39,
            code: 47,
            object: 58,
            bytes: 86,
            string: 89,
        },
        _ => return Err(Unsupported::Version(version)),
    };
    let invalid = Unsupported::Unreadable("_Py_DebugOffsets");
    let mut bytes = [[0; 8]; WORDS];
    read(bytes.as_flattened_mut()).ok_or(invalid)?;
    let words = bytes.map(u64::from_le_bytes);
    if words[0] != COOKIE {
        return Err(invalid);
    }
    let layout = read_groups(&words, &groups).ok_or(invalid)?;
    if words[FREE_THREADED] == 0 || version.minor == 13 {
        return Ok(layout);
    }
    with_thread_local_bytecode(layout, &words, &groups).ok_or(invalid)
}

fn with_thread_local_bytecode(
    layout: Layout,
    words: &[u64; WORDS],
    groups: &Groups,
) -> Option<Layout> {
    let (index, copies) = (words[groups.frame + 7], words[groups.code + 10]);
    let expected = (layout.code_instructions).checked_sub(TLBC_BEFORE_INSTRUCTIONS)?;
    (copies == expected.into() && index < OBJECT_BYTES as u64 - 4).then_some(Layout {
        frame_tlbc_index: index as u8,
        string_state_shift: WIDE_INTERNED_SHIFT,
        ..layout
    })
}

fn read_groups(words: &[u64; WORDS], groups: &Groups) -> Option<Layout> {
    let field = |group: usize, index: usize| u16::try_from(words[group + index]).ok();
    // eBPF reads only the start of an object.
    let near = |group, index| field(group, index).filter(|&at| usize::from(at) + 8 <= OBJECT_BYTES);
    let code_first_line = near(groups.code, 5)?;
    let string_ascii_data = near(groups.string, 3)?;
    Some(Layout {
        style: Style::EntryFrame as u8,
        entry_marker: ENTRY_MARKER,
        interpreters_address: field(RUNTIME, 2)?.into(),
        interpreter_next: field(INTERPRETER, 2)?,
        interpreter_threads: field(INTERPRETER, 3)?,
        thread_next: field(groups.thread, 2)?,
        thread_frame: field(groups.thread, 4)?,
        thread_id: field(groups.thread, groups.thread_id)?,
        frame_previous: near(groups.frame, 1)?,
        frame_code: near(groups.frame, 2)?,
        frame_instruction: near(groups.frame, 3)?,
        frame_locals: field(groups.frame, 4)?,
        frame_marker: near(groups.frame, 5)?,
        code_file: near(groups.code, 1)?,
        code_name: near(groups.code, 3)?,
        code_lines: near(groups.code, 4)?,
        code_first_line,
        code_version: Some(code_first_line + FIRST_LINE_TO_VERSION)
            .filter(|&at| usize::from(at) + 4 <= OBJECT_BYTES)?,
        code_instructions: field(groups.code, 9)?,
        object_type: near(groups.object, 1)?,
        bytes_length: near(groups.bytes, 1)?,
        bytes_data: near(groups.bytes, 2)?,
        string_state: near(groups.string, 1)?,
        string_length: near(groups.string, 2)?,
        string_ascii_data,
        string_compact_data: string_ascii_data + COMPACT_STRING_EXTRA,
        ..Layout::default()
    })
}
