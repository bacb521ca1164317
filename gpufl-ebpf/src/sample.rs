//! CPU samples.

use gpufl_abi::maps::ThreadKey;
use gpufl_abi::ring::{Event, LINK_ARGUMENT, Source};

use crate::maps::{PROCESSES, THREADS, config};
use crate::{arch, capture, memory, task};

/// Samples the current thread, if the agent asked for its process.
#[inline(always)]
pub fn take() -> Option<()> {
    let mut event = Event {
        source: Source::Sample as u8,
        ..Event::default()
    };
    if task::identify(&mut event.header) == 0 {
        return None;
    }
    let key = ThreadKey {
        pid: event.header.pid,
        tid: event.header.tid,
    };
    // SAFETY: the values are read at once, and a preallocated map never frees one.
    let (process, thread) = unsafe { (PROCESSES.get(key.pid)?, THREADS.get(key)) };
    if process.sampled == 0 {
        return None;
    }
    event.call.args[0] = config!(sample_period_ns);
    event.registers = arch::user_registers();
    event.call.args[LINK_ARGUMENT] = arch::user_link_register();
    // A process that is in the middle of an exec or an exit has no stack.
    memory::user::<u8>(event.registers.sp)?;
    if let Some(thread) = thread {
        event.call.ranges = thread.ranges;
        if capture::leave_wait(&mut event, thread) {
            event.call.api = thread.wait_api;
            // The registers are now those of the wait's caller.
            event.call.args[LINK_ARGUMENT] = 0;
        }
    }
    capture::send::<false>(&mut event);
    None
}
