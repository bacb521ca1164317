//! Keeps file descriptors free for the store and for `/proc`, however many processes there are.
//!
//! The kernel always hands out the lowest free number. Long-lived descriptors are opened only while
//! that number is well below the limit, so the numbers above it stay free.

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Raises the soft limit on open files to the hard one, and returns both as they were. Profiling
/// holds every library of every process open, which is more than the usual soft limit allows.
pub fn raise_file_limit() -> nix::Result<(u64, u64)> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok((soft, hard))
}

/// How many a process may have open.
pub fn limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft)
}

/// Probes leave a larger reserve than files do, so that a process that has probes can still have
/// its files opened for unwinding.
pub fn has_room_for_probes() -> bool {
    leaves_free(256)
}

pub fn has_room_for_files() -> bool {
    leaves_free(128)
}

/// Under a limit of less than 1,024, the reserve shrinks with it.
fn leaves_free(reserve: u64) -> bool {
    let limit = limit();
    let reserve = reserve * limit.min(1024) / 1024;
    File::open("/proc").is_ok_and(|lowest| lowest.as_raw_fd() as u64 + reserve < limit)
}
