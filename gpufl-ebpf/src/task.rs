//! Who the current thread is. It all comes from the kernel, never from a payload.

use aya_ebpf::helpers::generated::{
    bpf_get_current_pid_tgid, bpf_get_current_task, bpf_ktime_get_ns,
};
use gpufl_abi::maps::{Thread, ThreadKey};
use gpufl_abi::ring::Header;

use crate::maps::{PROCESSES, THREADS, config};
use crate::memory::{self, kernel};

/// The kernel's own limit on nested PID namespaces.
const MAX_NAMESPACES: u32 = 32;
const MAX_ANCESTORS: u32 = 64;
/// The kernel's own limit on nested return probes.
pub const MAX_PROBED_RETURNS: u32 = 64;
/// The size of the kernel's `struct upid`: a number, then a pointer to its namespace.
const UPID_BYTES: u32 = 16;

#[inline(always)]
fn current() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_get_current_task() }
}

/// A task's id in the agent's PID namespace, or zero if it has none there.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn visible_id(task: u64) -> u32 {
    let pid: u64 = kernel(task, config!(kernel.task_thread_pid));
    let numbers = config!(kernel.pid_numbers);
    if config!(pid_namespace) == 0 {
        return kernel(pid, numbers);
    }
    let deepest: u32 = kernel(pid, config!(kernel.pid_level));
    for level in 1..MAX_NAMESPACES {
        // The compiler would merge the two bounds, into one that Linux 6.1 cannot follow.
        if level > memory::volatile(&deepest) {
            break;
        }
        let [number, namespace]: [u64; 2] = kernel(pid, numbers + level * UPID_BYTES);
        if kernel::<u32>(namespace, config!(kernel.namespace_inode)) == config!(pid_namespace) {
            return number as u32;
        }
    }
    0
}

#[inline(always)]
fn process_id(task: u64) -> u32 {
    visible_id(kernel(task, config!(kernel.task_group_leader)))
}

#[inline(always)]
fn descends_from(ancestor: u32) -> bool {
    let mut task = current();
    for _ in 0..MAX_ANCESTORS {
        task = kernel(task, config!(kernel.task_parent));
        match process_id(task) {
            0 => break,
            pid if pid == ancestor => return true,
            _ => {}
        }
    }
    false
}

/// Fills in who and when. It returns zero for a process that the agent does not follow.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn identify(header: *mut Header) -> u32 {
    let Some(header) = memory::checked_mut(header) else {
        return 0;
    };
    // SAFETY: these helpers take no arguments.
    let (time_ns, ids) = unsafe { (bpf_ktime_get_ns(), bpf_get_current_pid_tgid()) };
    header.time_ns = time_ns;
    (header.pid, header.tid) = ((ids >> 32) as u32, ids as u32);
    if config!(pid_namespace) != 0 {
        let is_leader = header.pid == header.tid;
        header.tid = visible_id(current());
        header.pid = if is_leader {
            header.tid
        } else {
            process_id(current())
        };
    }
    if header.pid == 0 {
        return 0;
    }
    // SAFETY: the value is read at once, and a preallocated map never frees one.
    if let Some(process) = unsafe { PROCESSES.get(header.pid) } {
        header.generation = process.generation;
        return 1;
    }
    let ancestor = config!(ancestor);
    (ancestor == 0 || descends_from(ancestor)).into()
}

/// What is remembered about the thread.
#[inline(always)]
pub fn thread(header: &Header) -> Option<&'static mut Thread> {
    let key = ThreadKey {
        pid: header.pid,
        tid: header.tid,
    };
    static NEW: Thread = bytemuck::zeroed();
    // By value, it would be copied to the stack.
    let new: &Thread = &NEW;
    let thread = THREADS.get_ptr_mut(key).or_else(|| {
        THREADS.insert(key, new, 0).ok()?;
        THREADS.get_ptr_mut(key)
    })?;
    // SAFETY: only this thread uses the entry, and a preallocated map never frees one.
    Some(unsafe { &mut *thread })
}

/// The thread pointer. A thread's stack ends just below it.
#[inline(always)]
pub fn thread_pointer() -> u64 {
    kernel(current(), config!(kernel.task_thread_pointer))
}

/// The kernel's record of the innermost call that has a return probe, whoever set it, or zero.
#[inline(always)]
pub fn probed_return() -> u64 {
    match kernel(current(), config!(kernel.task_uprobes)) {
        0 => 0,
        uprobes => kernel(uprobes, config!(kernel.uprobes_returns)),
    }
}

/// The process's `mm_struct`.
#[inline(always)]
pub fn address_space() -> u64 {
    kernel(current(), config!(kernel.task_mm))
}

/// Where the main thread's frames end, and its arguments and environment begin.
#[inline(always)]
pub fn main_stack_top() -> u64 {
    kernel(address_space(), config!(kernel.mm_start_stack))
}
