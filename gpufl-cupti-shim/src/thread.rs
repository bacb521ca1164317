//! Who the calling thread is, and how the process's other threads stand.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

thread_local! {
    static ID: Cell<u32> = const { Cell::new(0) };
    static SERIAL: Cell<u64> = const { Cell::new(0) };
    static STACK: Cell<Option<ThreadStack>> = const { Cell::new(None) };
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

/// The addresses of a thread's own stack. A fiber's or a signal handler's stack lies elsewhere.
#[derive(Clone, Copy, bytemuck::Zeroable)]
pub struct ThreadStack {
    pub low: u64,
    pub high: u64,
}

impl ThreadStack {
    #[cold]
    fn find() -> Self {
        let (mut low, mut size) = (std::ptr::null_mut(), 0);
        // SAFETY: the attributes are plain data, and are used only once they are filled.
        unsafe {
            let mut attributes = std::mem::zeroed();
            if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
                libc::pthread_attr_getstack(&attributes, &mut low, &mut size);
                libc::pthread_attr_destroy(&mut attributes);
            }
        }
        Self {
            low: low.addr() as u64,
            high: (low.addr() + size) as u64,
        }
    }

    pub fn room_above(self, address: u64) -> Option<u64> {
        (self.low..self.high)
            .contains(&address)
            .then(|| self.high - address)
    }
}

/// Its stack, which is empty if the C library cannot tell. A thread's first call allocates.
#[inline]
pub fn stack() -> ThreadStack {
    STACK.get().unwrap_or_else(|| {
        let stack = ThreadStack::find();
        STACK.set(Some(stack));
        stack
    })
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
