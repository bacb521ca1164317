//! Keeps the C allocator from holding on to memory after a burst, and from holding capture up in one.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicPtr, Ordering};

/// Left alone, glibc raises this threshold to the largest block ever freed, and large blocks then
/// fragment the heap. Rounds of capture stay below it, so they cost no system calls.
const OWN_MAPPING_BYTES: libc::c_int = 3 << 20;
/// Up to this much free memory is kept until [`release`]. Returning a page to the kernel and
/// faulting it in again costs as much as storing one kernel's row.
const KEPT_BYTES: libc::c_int = 32 << 20;
/// How far the heap grows at once. Each time locks the address space, for which even a real-time thread can
/// wait behind one that has no core. Pages that are never touched cost nothing.
const GROWTH_BYTES: libc::c_int = 16 << 20;
/// A wait for the lock takes two system calls, and most holders let go sooner than that.
const SPINS: usize = 200;

/// It is null until [`inherit_priority`], and in a forked child.
static LOCK: AtomicPtr<libc::pthread_mutex_t> = AtomicPtr::new(std::ptr::null_mut());

/// The C allocator, behind a lock whose holder takes the priority of those that wait for it. With glibc's own
/// lock, capture would wait for as long as an ordinary thread that holds it gets no core.
pub struct Allocator;

#[inline]
fn locked<T>(call: impl FnOnce() -> T) -> T {
    let lock = LOCK.load(Ordering::Acquire);
    // SAFETY: the mutex is initialized and never freed, and no call unwinds or takes it again.
    unsafe {
        let is_locked = !lock.is_null()
            && ((0..SPINS).any(|_| libc::pthread_mutex_trylock(lock) == 0)
                || libc::pthread_mutex_lock(lock) == 0);
        let result = call();
        if is_locked {
            libc::pthread_mutex_unlock(lock);
        }
        result
    }
}

// SAFETY: each call is passed on as it is.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: by the caller's promise.
        locked(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: by the caller's promise.
        locked(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: by the caller's promise.
        locked(|| unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: by the caller's promise.
        locked(|| unsafe { System.dealloc(block, layout) })
    }
}

/// Sets the allocator's thresholds. Call it before any thread starts.
pub fn configure() {
    // SAFETY: it takes no pointers.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING_BYTES);
        libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_BYTES);
    }
}

/// Makes all threads use glibc's main arena, so that they share their free memory. It is also the
/// only arena that can be trimmed completely.
pub(crate) fn share() {
    // SAFETY: it takes no pointers.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_TOP_PAD, GROWTH_BYTES);
    }
}

/// Puts the allocator behind its lock. That helps only a real-time thread. Any other would wait for longer,
/// since the lock is handed to each waiter in turn, whether or not that has a core.
pub(crate) fn inherit_priority() {
    extern "C" fn in_child() {
        LOCK.store(std::ptr::null_mut(), Ordering::Release);
    }
    let lock = Box::into_raw(Box::new(libc::PTHREAD_MUTEX_INITIALIZER));
    // SAFETY: the attributes are initialized before their use, and nothing else has the mutex yet.
    unsafe {
        let mut attributes = std::mem::zeroed();
        libc::pthread_mutexattr_init(&mut attributes);
        libc::pthread_mutexattr_setprotocol(&mut attributes, libc::PTHREAD_PRIO_INHERIT);
        if libc::pthread_mutex_init(lock, &attributes) == 0 {
            libc::pthread_atfork(None, None, Some(in_child));
            LOCK.store(lock, Ordering::Release);
        }
    }
}

/// Gives free pages back to the kernel.
pub(crate) fn release() {
    // SAFETY: it takes no pointers.
    locked(|| unsafe { libc::malloc_trim(0) });
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::{Duration, Instant};

    use nix::unistd::{Pid, gettid};

    use super::*;

    /// Whether a thread sleeps, and its priority of the moment.
    fn standing(thread: Pid) -> (bool, String) {
        let stat = std::fs::read_to_string(format!("/proc/self/task/{thread}/stat")).unwrap();
        let fields = Vec::from_iter(stat.rsplit_once(") ").unwrap().1.split(' '));
        (fields[0] == "S", fields[15].into())
    }

    #[test]
    fn a_thread_in_the_allocator_takes_the_priority_of_one_that_waits() {
        inherit_priority();
        let (sender, ids) = mpsc::channel();
        let (waiter, [own, its]) = locked(|| {
            let waiter = std::thread::spawn(move || {
                crate::priority::set_rank(gettid(), crate::priority::Rank::Capture);
                sender.send(gettid()).unwrap();
                locked(|| ());
            });
            let (id, start) = (ids.recv().unwrap(), Instant::now());
            while !standing(id).0 && start.elapsed() < Duration::from_secs(60) {
                std::thread::yield_now();
            }
            (waiter, [gettid(), id].map(standing))
        });
        waiter.join().unwrap();
        assert_eq!(its, (true, own.1));
    }
}
