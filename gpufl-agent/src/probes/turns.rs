//! Lets probes that are perf events be attached ahead of those that wait to be detached.
//!
//! Linux opens and closes such events under one lock for the whole host, and a close holds it for a tenth
//! of a second. Each site of a new job would wait there for every close that had reached the kernel.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::mutex::lock;

/// How long a close gives way, since an attach can be stuck for good.
const PATIENCE: Duration = Duration::from_secs(1);

static CLOSING: Mutex<()> = Mutex::new(());
/// How many calls are opening events.
static OPENING: Mutex<usize> = Mutex::new(0);
static OPENED: Condvar = Condvar::new();

/// Runs a call that opens events.
pub fn open<T>(call: impl FnOnce() -> T) -> T {
    *lock(&OPENING) += 1;
    let result = call();
    *lock(&OPENING) -= 1;
    OPENED.notify_all();
    result
}

/// Runs a call that closes an event, once no other is being opened or closed.
pub fn close(call: impl FnOnce()) {
    let _turn = lock(&CLOSING);
    drop(OPENED.wait_timeout_while(lock(&OPENING), PATIENCE, |calls| *calls > 0));
    call();
}
