//! Sends a program's arguments and variables ahead of its first event. Its labels come from them, and
//! a short one is gone before the agent can read `/proc`.

use gpufl_abi::mix;
use gpufl_abi::ring::{Blob, Content, Header, MAX_BLOB};

use crate::maps::config;
use crate::output::{self, NO_ROOM};
use crate::{memory, task};

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_invocation(header: *const Header) -> u32 {
    let Some(header) = memory::checked(header) else {
        return 0;
    };
    let space = task::address_space();
    let stack_start: u64 = memory::kernel(space, config!(kernel.mm_start_stack));
    // The generation outlives an exec, until the agent has heard of that.
    let program = mix(space, stack_start);
    if output::was_sent(header, Content::Invocation, program) {
        return 0;
    }
    let arguments: u64 = memory::kernel(space, config!(kernel.mm_arg_start));
    let variables: u64 = memory::kernel(space, config!(kernel.mm_env_start));
    let end: u64 = memory::kernel(space, config!(kernel.mm_env_end));
    let fits = |start: u64| end.wrapping_sub(start) <= MAX_BLOB as u64;
    let from = if fits(arguments) {
        arguments
    } else {
        variables
    };
    let mut blob = Blob {
        header: *header,
        key: stack_start,
        len: end.wrapping_sub(from) as u32,
        detail: variables.wrapping_sub(from) as u32,
    };
    blob.header.content = Content::Invocation as u32;
    if !fits(from) || output::send_blob(&blob, from) != NO_ROOM {
        output::mark_sent(header, Content::Invocation, program);
    }
    0
}
