//! Lets only one of a store's agents follow each process, so that its work is stored once.
//!
//! Each lock covers one byte of the store's folder, at an offset made from the pid. It takes no
//! room on the disk, and the kernel drops it when the agent dies.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use foldhash::HashMap;
use nix::fcntl::{FcntlArg, fcntl};

use crate::clock::SECOND;

/// A lock outlasts its process, whose last events another agent may have yet to read.
const GRACE_PERIOD: u64 = 10 * SECOND;
/// The kernel's `PID_MAX_LIMIT` is 2 to this power.
const PID_BITS: u32 = 22;

pub struct ProcessLocks {
    folder: File,
    /// Pids mean something only in a namespace, so each has a range of its own.
    first_offset: u64,
    /// When each locked process was last followed.
    held: HashMap<u32, u64>,
}

impl ProcessLocks {
    pub fn open(store: &Path) -> Option<Self> {
        Some(Self {
            folder: File::open(store).ok()?,
            first_offset: std::fs::metadata("/proc/self/ns/pid").ok()?.ino() << PID_BITS,
            held: HashMap::default(),
        })
    }

    /// Returns false if another agent has the process. Where locks do not work, none has.
    pub fn take(&mut self, pid: u32, now: u64) -> bool {
        // A folder takes only shared locks. So an agent locks, and then looks for another's lock.
        // Two that see each other both withdraw, and try again.
        while !self.held.contains_key(&pid) {
            if self.is_held_by_another(pid) {
                return false;
            }
            self.set(pid, libc::F_RDLCK);
            if !self.is_held_by_another(pid) {
                break;
            }
            self.set(pid, libc::F_UNLCK);
        }
        self.held.insert(pid, now);
        true
    }

    /// Gives up the processes that have not been followed for a while.
    pub fn renew(&mut self, is_followed: impl Fn(u32) -> bool, now: u64) {
        for (pid, last) in std::mem::take(&mut self.held) {
            let last = if is_followed(pid) { now } else { last };
            if now < last + GRACE_PERIOD {
                self.held.insert(pid, last);
            } else {
                self.set(pid, libc::F_UNLCK);
            }
        }
    }

    fn lock(&self, pid: u32, kind: libc::c_int) -> libc::flock {
        libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: (self.first_offset + u64::from(pid)) as _,
            l_len: 1,
            l_pid: 0,
        }
    }

    fn set(&self, pid: u32, kind: libc::c_int) {
        let _ = fcntl(&self.folder, FcntlArg::F_OFD_SETLK(&self.lock(pid, kind)));
    }

    fn is_held_by_another(&self, pid: u32) -> bool {
        let mut lock = self.lock(pid, libc::F_WRLCK);
        let asked = fcntl(&self.folder, FcntlArg::F_OFD_GETLK(&mut lock));
        asked.is_ok() && libc::c_int::from(lock.l_type) != libc::F_UNLCK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_holds_until_a_while_after_its_process() {
        let store = tempfile::tempdir().unwrap();
        let [mut first, mut second] = [(); 2].map(|()| ProcessLocks::open(store.path()).unwrap());
        assert!(first.take(7, 0) && first.take(8, 0) && second.take(9, 0));
        first.renew(|pid| pid == 7, GRACE_PERIOD - 1);
        assert_eq!([7, 8].map(|pid| second.take(pid, 0)), [false, false]);
        first.renew(|pid| pid == 7, GRACE_PERIOD);
        assert_eq!([7, 8].map(|pid| second.take(pid, 0)), [false, true]);
    }
}
