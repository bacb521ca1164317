//! A descriptor that the shim keeps open. A program may close every descriptor, and then open another
//! under the same number. There are no locks here, since signal handlers and forked children use it too.

use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};

pub struct Descriptor {
    number: AtomicI32,
    cookie: AtomicU64,
}

impl Descriptor {
    pub const fn none() -> Self {
        Self {
            number: AtomicI32::new(-1),
            cookie: AtomicU64::new(0),
        }
    }

    pub fn set(&self, file: OwnedFd) {
        let number = file.into_raw_fd();
        self.cookie.store(cookie(number).unwrap_or(0), Relaxed);
        self.number.store(number, Relaxed);
    }

    /// It is `None` unless the number still stands for our file.
    pub fn get(&self) -> Option<BorrowedFd<'_>> {
        let number = self.number.load(Relaxed);
        let is_ours = cookie(number)? == self.cookie.load(Relaxed);
        // SAFETY: it was just found to be open.
        is_ours.then(|| unsafe { BorrowedFd::borrow_raw(number) })
    }

    pub fn close(&self) {
        let is_ours = self.get().is_some();
        let number = self.number.swap(-1, Relaxed);
        if is_ours {
            // SAFETY: the descriptor is ours, and has been forgotten.
            unsafe { libc::close(number) };
        }
    }
}

/// What tells an open file from any other that could take its number.
fn cookie(number: i32) -> Option<u64> {
    // SAFETY: the struct is plain data, and the call only fills it.
    unsafe {
        let mut status: libc::stat64 = std::mem::zeroed();
        (libc::fstat64(number, &mut status) == 0)
            .then(|| gpufl_abi::mix(status.st_dev, status.st_ino))
    }
}
