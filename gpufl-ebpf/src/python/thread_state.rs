//! Finds the current thread's innermost frame. The GIL's holder is of no use for that, since the
//! GIL is usually released around a launch.

use gpufl_abi::python::Style;

use crate::scratch::Scratch;
use crate::{arch, memory, task};

/// Their product is the most interpreters and thread states that are tried. The verifier follows each
/// turn of a loop, but checks a function that it calls only once.
const LAPS: usize = 64;
const STEPS: usize = 256;

const CONTINUE: u32 = 0;
const FOUND: u32 = 1;
const END: u32 = 2;

/// Starts the walk. It returns whether the thread is running Python.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_first_frame(scratch: *mut Scratch) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let Some(thread) = task::thread(&scratch.event.header) else {
        return 0;
    };
    let thread_pointer = task::thread_pointer();
    if thread.python_state != 0 {
        // The state may have been freed since, so a failure is no fault: search again.
        let fault = scratch.fault;
        if enter_state(scratch, thread.python_state, thread_pointer) != 0 {
            return 1;
        }
        scratch.fault = fault;
    }
    thread.python_state = 0;
    let Some(interpreter) = scratch.read(scratch.walk.layout.interpreters_address) else {
        return 0;
    };
    (scratch.walk.interpreter, scratch.walk.thread_state) = (interpreter, 0);
    for _ in 0..LAPS {
        match search_states(scratch, thread_pointer) {
            CONTINUE => continue,
            FOUND => thread.python_state = scratch.walk.thread_state,
            _ => {}
        }
        break;
    }
    (thread.python_state != 0).into()
}

/// Goes on looking for the thread's state that has a frame.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_states(scratch: *mut Scratch, thread_pointer: u64) -> u32 {
    for _ in 0..STEPS {
        match try_next_state(scratch, thread_pointer) {
            CONTINUE => {}
            outcome => return outcome,
        }
    }
    CONTINUE
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn try_next_state(scratch: *mut Scratch, thread_pointer: u64) -> u32 {
    memory::checked_mut(scratch)
        .and_then(|scratch| advance(scratch, thread_pointer))
        .unwrap_or(END)
}

#[inline(always)]
fn advance(scratch: &mut Scratch, thread_pointer: u64) -> Option<u32> {
    let (state, interpreter) = (scratch.walk.thread_state, scratch.walk.interpreter);
    if state != 0 {
        if enter_state(scratch, state, thread_pointer) != 0 {
            return Some(FOUND);
        }
        scratch.walk.thread_state =
            scratch.read(state + u64::from(scratch.walk.layout.thread_next))?;
    } else if interpreter != 0 {
        scratch.walk.thread_state =
            scratch.read(interpreter + u64::from(scratch.walk.layout.interpreter_threads))?;
        scratch.walk.interpreter =
            scratch.read(interpreter + u64::from(scratch.walk.layout.interpreter_next))?;
    } else {
        return Some(END);
    }
    Some(CONTINUE)
}

/// Points the walk at a state's innermost frame, if the state is the thread's and has one.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn enter_state(scratch: *mut Scratch, state: u64, thread_pointer: u64) -> u32 {
    memory::checked_mut(scratch)
        .and_then(|scratch| enter(scratch, state, thread_pointer))
        .unwrap_or(false)
        .into()
}

#[inline(always)]
fn enter(scratch: &mut Scratch, state: u64, thread_pointer: u64) -> Option<bool> {
    let owner = scratch.read(state + u64::from(scratch.walk.layout.thread_id))?;
    if !arch::is_pthread(owner, thread_pointer) {
        return None;
    }
    let style = scratch.walk.layout.style;
    if style != Style::EntryFrame as u8 {
        scratch.walk.cframe = scratch.read(state + u64::from(scratch.walk.layout.thread_cframe))?;
    }
    let pointer = if style == Style::CFramePerFrame as u8 || style == Style::EntryFrame as u8 {
        state + u64::from(scratch.walk.layout.thread_frame)
    } else {
        scratch.walk.cframe + u64::from(scratch.walk.layout.cframe_frame)
    };
    let frame: u64 = scratch.read(pointer)?;
    scratch.walk.frame = frame;
    if frame == 0 || style != Style::EntryFrame as u8 {
        return Some(frame != 0);
    }
    // A Python frame always has an entry frame before it. An idle state has only its base frame.
    Some(scratch.read::<u64>(frame + u64::from(scratch.walk.layout.frame_previous))? != 0)
}
