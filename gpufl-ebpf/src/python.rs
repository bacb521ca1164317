//! Walks the current thread's Python frames, by the layout that the agent or the shim gave for its process.
//!
//! An event carries only a hash of the frames. The frames themselves, and each code object's names
//! and line table, are sent the first time that they are seen.

mod cache;
mod code;
mod thread_state;

use gpufl_abi::mix;
use gpufl_abi::python::{
    CALLS_MODULE, Frame, Layout, MAX_FRAMES, MAX_MODULES, Module, Style, TLBC_BEFORE_INSTRUCTIONS,
    TLBC_ENTRIES,
};
use gpufl_abi::ring::{Content, flags};

use crate::maps::{INTERPRETERS, PROCESSES};
use crate::memory::{self, at_most};
use crate::output::{self, SENT_OK};
use crate::scratch::Scratch;
use crate::task;

/// Entry frames take a step each, and yield nothing.
const MAX_STEPS: usize = 2 * MAX_FRAMES;

/// Sets the event's `python` and flags.
#[inline(always)]
pub fn add_python_stack(scratch: &mut Scratch) {
    if read_python_stack(scratch) == 0 {
        return;
    }
    if send_frames(scratch) == 0 {
        scratch.event.python = 0;
        scratch.event.flags |= flags::PYTHON_LOST;
    }
}

/// Returns whether there are frames that the agent does not have.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_python_stack(scratch: *mut Scratch) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    if find_layout(scratch) == 0 || thread_state::find_first_frame(scratch) == 0 {
        return 0;
    }
    walk_frames(scratch);
    if scratch.walk.frame != 0 {
        scratch.event.flags |= flags::PYTHON_TRUNCATED;
    }
    if scratch.walk.count == 0 {
        return 0;
    }
    scratch.event.python = scratch.walk.hash | 1;
    (!output::was_sent(
        &scratch.event.header,
        Content::PythonStack,
        scratch.event.python,
    ))
    .into()
}

/// Sets the walk's layout. It returns whether the process has an interpreter.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_layout(scratch: *mut Scratch) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let from_shim = core::mem::take(&mut scratch.event.python);
    // SAFETY: the values are copied at once, and a preallocated map never frees one.
    let layout = unsafe {
        match PROCESSES.get(scratch.event.header.pid) {
            Some(process) => Some(&process.python),
            None => INTERPRETERS.get(task::main_stack_top()),
        }
    };
    if let Some(layout) = layout.filter(|layout| layout.style != 0) {
        memory::assign(&mut scratch.walk.layout, layout);
        return 1;
    }
    if from_shim == 0 {
        return 0;
    }
    let to = (&raw mut scratch.walk.layout).cast();
    // SAFETY: any bytes are a valid layout, and every read by it is checked.
    let is_read = unsafe { memory::copy_user(to, from_shim, size_of::<Layout>()) };
    if !is_read {
        scratch.note_fault(from_shim, size_of::<Layout>());
    }
    is_read.into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_frames(scratch: *mut Scratch) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let walk = &mut scratch.walk;
    let layout = &walk.layout;
    let last = layout.frame_previous.max(layout.frame_code);
    let last = last.max(layout.frame_tlbc_index.into());
    walk.frame_bytes = last.max(layout.frame_instruction).max(layout.frame_marker) / 8 * 8 + 8;
    let last = layout
        .code_name
        .max(layout.code_file)
        .max(layout.code_lines);
    walk.code_bytes = last.max(layout.code_first_line).max(layout.code_version) / 8 * 8 + 8;
    (walk.hash, walk.count, walk.module_count) = (0, 0, 0);
    scratch.cache.clear();
    walk_loop(scratch)
}

/// A function of its own, since the verifier would otherwise check the loop again for each branch
/// in [`walk_frames`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_loop(scratch: *mut Scratch) -> u32 {
    for _ in 0..MAX_STEPS {
        if next_frame(scratch) == 0 {
            break;
        }
    }
    0
}

/// Returns whether the walk goes on.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn next_frame(scratch: *mut Scratch) -> u32 {
    memory::checked_mut(scratch)
        .and_then(|scratch| step(scratch).map(|()| scratch.walk.frame != 0))
        .unwrap_or(false)
        .into()
}

#[inline(always)]
fn step(scratch: &mut Scratch) -> Option<()> {
    let address = scratch.walk.frame;
    if cache::load_frame(scratch, address) == 0 {
        return None;
    }
    let layout = &scratch.walk.layout;
    let (style, previous) = (layout.style, scratch.word(layout.frame_previous));
    let marker = scratch.word(layout.frame_marker) as u8;
    if style >= Style::EntryFrameViaCFrame as u8 && marker >= layout.entry_marker {
        anchor_last_frame(scratch, address);
        scratch.walk.frame = previous;
        return Some(());
    }

    let code = scratch.word(layout.frame_code) & !3;
    let position = scratch.word(layout.frame_instruction);
    let instruction = if style == Style::CFramePerFrame as u8 {
        (position as i32).wrapping_mul(2)
    } else {
        // A sample can catch a frame between two copies of its bytecode. It then has no line.
        let offset = position.wrapping_sub(bytecode_start(scratch, code));
        i32::try_from(offset as i64).unwrap_or(i32::MAX)
    };
    let index = scratch.walk.count as usize;
    if index >= MAX_FRAMES {
        return None;
    }
    let key = match cache::cached_code_key(scratch, code) {
        0 => code::code_key(scratch, code),
        key => key,
    };
    if key == 0 {
        return None;
    }
    if key & CALLS_MODULE != 0 {
        add_module(scratch, address);
    }
    let index = at_most::<{ MAX_FRAMES - 1 }>(index);
    scratch.frames[index] = Frame {
        code: key,
        instruction,
        anchor: 0,
    };
    scratch.code_addresses[index] = code;
    scratch.walk.count += 1;
    scratch.walk.hash = mix(mix(scratch.walk.hash, key), instruction as u64);

    if style == Style::CFramePerFrame as u8 || style == Style::EntryFlag as u8 && marker != 0 {
        let cframe = scratch.walk.cframe;
        anchor_last_frame(scratch, cframe);
        scratch.walk.cframe =
            scratch.read(cframe + u64::from(scratch.walk.layout.cframe_previous))?;
    }
    scratch.walk.frame = previous;
    Some(())
}

/// Adds the module that a frame calls, which is its first local.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_module(scratch: *mut Scratch, frame: u64) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let index = scratch.walk.module_count as usize;
    if index >= MAX_MODULES {
        return 0;
    }
    let local = scratch.read::<u64>(frame + u64::from(scratch.walk.layout.frame_locals));
    let address = local.unwrap_or(0) & !3;
    let class = memory::user(address + u64::from(scratch.walk.layout.object_type)).unwrap_or(0);
    scratch.modules[at_most::<{ MAX_MODULES - 1 }>(index)] = Module {
        address,
        class,
        dict: 0,
    };
    scratch.walk.module_count += 1;
    scratch.walk.hash = mix(mix(scratch.walk.hash, address), class);
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_module_dict(scratch: *mut Scratch, index: u32) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let module = &mut scratch.modules[at_most::<{ MAX_MODULES - 1 }>(index as usize)];
    let dict = (scratch.walk.layout).dict_pointer(module.address, module.class, memory::user);
    module.dict = dict.and_then(memory::user).unwrap_or(0);
    0
}

/// Where the bytecode that the loaded frame runs starts, or zero if that cannot be read.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn bytecode_start(scratch: *mut Scratch, code: u64) -> u64 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let layout = &scratch.walk.layout;
    let first_copy = code + u64::from(layout.code_instructions);
    let index = scratch.word(layout.frame_tlbc_index.into()) as u32;
    if layout.frame_tlbc_index == 0 || index == 0 {
        return first_copy;
    }
    scratch
        .read::<u64>(first_copy - u64::from(TLBC_BEFORE_INSTRUCTIONS))
        .and_then(|copies| scratch.read(copies + TLBC_ENTRIES + 8 * u64::from(index)))
        .unwrap_or(0)
}

/// Notes that the last frame is the outermost of the evaluation loop whose C frame holds `address`.
#[inline(always)]
fn anchor_last_frame(scratch: &mut Scratch, address: u64) {
    let above = u32::try_from(address.wrapping_sub(scratch.event.registers.sp)).unwrap_or(u32::MAX);
    if let Some(last) = (scratch.walk.count as usize).checked_sub(1) {
        let frame = &mut scratch.frames[at_most::<{ MAX_FRAMES - 1 }>(last)];
        if frame.anchor == 0 {
            frame.anchor = above.max(1);
            scratch.walk.hash = mix(scratch.walk.hash, above.into());
        }
    }
}

/// Sends the frames, after whichever of their code objects are new. Returns whether it could.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_frames(scratch: *mut Scratch) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    for index in 0..MAX_FRAMES as u32 {
        if index >= crate::memory::volatile(&scratch.walk.count) {
            break;
        }
        if code::send_code(scratch, index) == 0 {
            return 0;
        }
    }
    for index in 0..MAX_MODULES as u32 {
        if index >= crate::memory::volatile(&scratch.walk.module_count) {
            break;
        }
        add_module_dict(scratch, index);
    }
    let key = scratch.event.python;
    let modules = memory::address_of(&scratch.modules);
    let len = scratch.walk.module_count as usize * size_of::<Module>();
    if len != 0 && scratch.send(Content::Modules, key, 0, modules, len) != SENT_OK {
        return 0;
    }
    let (frames, len) = (
        memory::address_of(&scratch.frames),
        scratch.walk.count as usize * size_of::<Frame>(),
    );
    if scratch.send(Content::PythonStack, key, 0, frames, len) != SENT_OK {
        return 0;
    }
    // After a fault some names are missing, and the next capture should try again.
    if scratch.fault.len == 0 {
        output::mark_sent(&scratch.event.header, Content::PythonStack, key);
    }
    1
}
