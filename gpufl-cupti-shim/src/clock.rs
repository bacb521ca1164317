//! The clock that every time in a batch is in.
//!
//! It is the wall clock as it stood at first use, carried on by `CLOCK_MONOTONIC`. CUPTI's records
//! keep to the same line: after the wall clock steps, `cuptiGetTimestamp` follows it and they do not.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1_000 * MILLISECOND;

#[inline]
fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(clock, &mut time) };
    (time.tv_sec as u64)
        .wrapping_mul(SECOND)
        .wrapping_add(time.tv_nsec as u64)
}

#[inline]
pub fn monotonic() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

pub fn wall() -> u64 {
    read(libc::CLOCK_REALTIME)
}

/// How long the calling thread has run.
pub fn thread_cpu() -> u64 {
    read(libc::CLOCK_THREAD_CPUTIME_ID)
}

/// A thread's CPU time, for other threads to read.
#[derive(Clone, Copy)]
pub struct ThreadClock(libc::clockid_t);

impl ThreadClock {
    pub fn current() -> Self {
        let mut id = libc::CLOCK_THREAD_CPUTIME_ID;
        // SAFETY: the thread is alive, and `id` is writable.
        unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut id) };
        Self(id)
    }

    pub fn read(self) -> u64 {
        read(self.0)
    }
}

/// How long all the process's threads have run.
pub fn process_cpu() -> u64 {
    read(libc::CLOCK_PROCESS_CPUTIME_ID)
}

/// The batch clock. It is `extern` because CUPTI may be given it as its timestamp callback.
pub extern "C" fn now() -> u64 {
    from_monotonic(monotonic())
}

pub fn from_monotonic(time: u64) -> u64 {
    // No `OnceLock`: a fork in the middle of its first use would hang the child.
    static OFFSET: AtomicU64 = AtomicU64::new(0);
    if OFFSET.load(Relaxed) == 0 {
        let _ = OFFSET.compare_exchange(0, measure_offset(), Relaxed, Relaxed);
    }
    time.wrapping_add(OFFSET.load(Relaxed))
}

/// Takes the tightest of a few readings, since an interruption in one would shift every time.
fn measure_offset() -> u64 {
    let readings = (0..5).map(|_| {
        let (before, wall, after) = (monotonic(), wall(), monotonic());
        (after - before, wall.wrapping_sub(before.midpoint(after)))
    });
    readings.min().map_or(0, |(_, offset)| offset)
}
