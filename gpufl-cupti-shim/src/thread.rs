//! Who the calling thread is, and how the process's other threads stand.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

thread_local! {
    static ID: Cell<u32> = const { Cell::new(0) };
    static SERIAL: Cell<u64> = const { Cell::new(0) };
}

/// Its id, as the process sees it.
#[inline]
pub fn id() -> u32 {
    if ID.get() == 0 {
        // SAFETY: the call takes no arguments. glibc's wrapper is newer than the oldest supported.
        ID.set(unsafe { libc::syscall(libc::SYS_gettid) } as u32);
    }
    ID.get()
}

/// A number that no other thread of this process has had. It is never zero.
#[inline]
pub fn serial() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    if SERIAL.get() == 0 {
        SERIAL.set(LAST.fetch_add(1, Relaxed) + 1);
    }
    SERIAL.get()
}

/// The one thread of a forked child has a new id.
pub fn forget_id() {
    ID.set(0);
}

pub fn is_alive(id: u32) -> bool {
    // SAFETY: the calls take no pointers, and signal zero is not sent.
    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), id, 0) == 0 }
}

/// As in `ps`: `S` waits for an event, and `Z` is a main thread that has ended.
pub fn state(id: u32) -> Option<char> {
    let status = std::fs::read(format!("/proc/self/task/{id}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.split_once("\nState:\t")?.1.chars().next()
}
