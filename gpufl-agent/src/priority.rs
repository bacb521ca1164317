//! Lets a stage keep up beside a job that has many more busy threads than there are cores.

use nix::unistd::Pid;

/// The weight of 87 ordinary threads.
const NICENESS: i32 = -20;
/// From Linux 6.12 on, a thread that wakes preempts one that has a longer slice. This is the least.
const SLICE_NS: u64 = 100_000;

/// Raises the calling thread's priority, as far as it is allowed to. That counts only against threads
/// of its own control group or session, since Linux shares the CPU among those first.
pub fn raise() {
    // SAFETY: it takes no pointers. On Linux it sets only this thread, and may be refused.
    let niceness = unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, NICENESS);
        libc::getpriority(libc::PRIO_PROCESS, 0)
    };
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        sched_nice: niceness,
        sched_priority: 0,
        sched_runtime: SLICE_NS,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the attributes have the size that they state, and outlive the call.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}

/// Lets a thread run before every ordinary one, of any group, where real-time scheduling is allowed. Or it
/// makes the thread ordinary again. Its work must be bounded by that of an ordinary thread.
pub fn preempt_others(thread: Pid, preempts: bool) {
    let policy = match preempts {
        true => libc::SCHED_RR,
        false => libc::SCHED_OTHER,
    } | libc::SCHED_RESET_ON_FORK;
    let lowest = libc::sched_param {
        sched_priority: preempts.into(),
    };
    // SAFETY: the parameters outlive the call. On Linux it sets only that thread, and may be refused.
    unsafe { libc::sched_setscheduler(thread.as_raw(), policy, &raw const lowest) };
}
