//! Keeps the shim's own troubles away from the program.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use gpufl_abi::batch::DropReason;

use crate::{clock, losses};

/// The longest that one of the program's threads waits for the shim's thread.
pub const TIMEOUT_NS: u64 = 5 * clock::SECOND;

/// Runs the body of a function that C calls. A panic is counted, and gives `None`.
#[inline(always)]
pub fn catch<T>(body: impl FnOnce() -> T) -> Option<T> {
    let result = catch_unwind(AssertUnwindSafe(body)).ok();
    if result.is_none() {
        losses::count(DropReason::ShimFault, 1);
    }
    result
}

/// Locks, even after a caught panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks, unless that takes so long that the holder may be waiting for this thread.
pub fn lock_with_timeout<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    wait_for(|| match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    })
}

/// Tries until `attempt` succeeds, or the timeout passes.
pub fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = clock::monotonic() + TIMEOUT_NS;
    loop {
        match attempt() {
            None if clock::monotonic() < deadline => std::thread::sleep(Duration::from_micros(200)),
            outcome => return outcome,
        }
    }
}
