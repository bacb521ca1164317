//! Lets a stage keep up beside a job that has many more busy threads than there are cores.

use nix::unistd::Pid;

use crate::clock::SECOND;

/// The weight of 87 ordinary threads.
const NICENESS: i32 = -20;
/// From Linux 6.12 on, a thread that wakes preempts one that has a longer slice. This is the least.
const SLICE_NS: u64 = 100_000;
/// A backlog that lasts longer is no burst, and must not cost a job its core.
const LONGEST_BOOST: u64 = SECOND;
/// Compressing it goes on for longer, since the tracker may first have to give up on stuck jobs.
const LONGEST_PACKING: u64 = 10 * SECOND;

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

/// For a thread that must get before a job's, but not before one that was raised.
pub fn raise_less() {
    // SAFETY: as in `raise`.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, NICENESS / 2) };
}

/// A thread runs before those of a lower rank, in any group.
#[derive(Clone, Copy)]
pub enum Rank {
    Ordinary = 0,
    Backlog = 1,
    Capture = 2,
}

/// It returns false where real-time scheduling is not allowed.
pub fn set_rank(thread: Pid, rank: Rank) -> bool {
    let policy = match rank {
        Rank::Ordinary => libc::SCHED_OTHER,
        _ => libc::SCHED_RR,
    } | libc::SCHED_RESET_ON_FORK;
    let parameters = libc::sched_param {
        sched_priority: rank as i32,
    };
    // SAFETY: the parameters outlive the call. On Linux it sets only that thread, and may be refused.
    unsafe { libc::sched_setscheduler(thread.as_raw(), policy, &raw const parameters) == 0 }
}

/// Says when the tracker preempts others. New stacks come as copies until it has taught them, so in a burst
/// it must not wait for a core. At other times it is ordinary, since a real-time thread seeks no idle core.
#[derive(Default)]
pub struct Boost {
    deep_since: Option<u64>,
    is_on: bool,
}

impl Boost {
    /// Whether the backlog is deep, and worth compressing.
    pub fn is_worth_packing(&self, now: u64) -> bool {
        (self.deep_since).is_some_and(|since| now < since + LONGEST_PACKING)
    }

    /// Whether the tracker should preempt others, if that has changed.
    pub fn update(&mut self, is_backlog_deep: bool, now: u64) -> Option<bool> {
        self.deep_since = is_backlog_deep.then(|| self.deep_since.unwrap_or(now));
        let is_on = (self.deep_since).is_some_and(|since| now < since + LONGEST_BOOST);
        (std::mem::replace(&mut self.is_on, is_on) != is_on).then_some(is_on)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_boost_ends_with_its_backlog_or_after_a_second() {
        let (mut boost, mut changes) = (Boost::default(), Vec::new());
        for tenth in 0..50 {
            let is_deep = matches!(tenth, 2..5 | 10..40 | 45..);
            let change = boost.update(is_deep, tenth * SECOND / 10);
            assert_eq!(boost.is_worth_packing(tenth * SECOND / 10), is_deep);
            changes.extend(change.map(|is_on| (tenth, is_on)));
        }
        let expected = [(2, true), (5, false), (10, true), (20, false), (45, true)];
        assert_eq!(changes, expected);
        assert!(!boost.is_worth_packing(15 * SECOND));
    }
}
