//! The life of the process: its environment, its forks and its exit.

use std::cell::Cell;
use std::fmt::Arguments;
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{guard, losses, nvtx, status, tracer};

static DEBUG: AtomicBool = AtomicBool::new(false);
static OPTED_OUT: AtomicBool = AtomicBool::new(false);

/// Prepares for work. Every entry point that starts something calls it, on the program's thread:
/// reading the environment from another would race with the program's `setenv`.
pub fn enter() {
    static ENTERED: AtomicBool = AtomicBool::new(false);
    DEBUG.store(is_set("GPUFL_SHIM_DEBUG"), Relaxed);
    OPTED_OUT.store(is_set("GPUFL_OPT_OUT"), Relaxed);
    if ENTERED.swap(true, Relaxed) {
        return;
    }
    // This library has its own copy of std, so the hook is not the program's.
    if !cfg!(test) {
        std::panic::set_hook(Box::new(|panic| debug(format_args!("{panic}"))));
    }
    // SAFETY: the handlers stay mapped, since the library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    flush_at_exit();
}

pub fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| gpufl_abi::is_on(value.as_encoded_bytes()))
}

pub fn opted_out() -> bool {
    OPTED_OUT.load(Relaxed)
}

/// Prints a line, if the user asked. It takes no lock, so a forked child may call it.
pub fn debug(message: Arguments) {
    if DEBUG.load(Relaxed) {
        let line = format!("gpufl shim[{}]: {message}\n", std::process::id());
        // SAFETY: the pointer and length are those of `line`.
        unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
    }
}

/// Arranges for the last flush to come before the destructors of all that is loaded by now.
pub fn flush_at_exit() {
    extern "C" fn on_exit() {
        guard::catch(|| {
            nvtx::finish();
            tracer::finish();
        });
    }
    // SAFETY: the handler stays mapped, and may run any number of times.
    unsafe { libc::atexit(on_exit) };
}

/// The locks that a forked child may need, in the order that they are always taken in.
type ForkLocks = (
    MutexGuard<'static, nvtx::Shared>,
    MutexGuard<'static, status::Status>,
);

thread_local! {
    static HELD: Cell<Option<ManuallyDrop<ForkLocks>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    // A signal handler may fork while its own thread holds a lock, so this wait must end.
    let locks = nvtx::lock_patiently().and_then(|nvtx| Some((nvtx, status::lock_patiently()?)));
    HELD.set(locks.map(ManuallyDrop::new));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// Leaves to the parent everything that happened before the fork.
extern "C" fn in_child() {
    guard::catch(|| {
        tracer::disown();
        losses::forget();
        match HELD.take().map(ManuallyDrop::into_inner) {
            Some((mut nvtx, mut status)) => {
                nvtx.disown();
                status.reset();
            }
            None => nvtx::abandon(),
        }
    });
}
