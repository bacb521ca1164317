//! What holds for the whole process: its environment, and whether it is a fork.

use std::fmt::Arguments;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static DEBUG: AtomicBool = AtomicBool::new(false);
static OPTED_OUT: AtomicBool = AtomicBool::new(false);
static DISOWNED: AtomicBool = AtomicBool::new(false);

/// It must run on the program's thread: on another it would race with the program's `setenv`.
pub fn read_environment() {
    DEBUG.store(is_set("GPUFL_SHIM_DEBUG"), Relaxed);
    OPTED_OUT.store(is_set("GPUFL_OPT_OUT"), Relaxed);
}

fn is_set(variable: &str) -> bool {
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

pub fn disown() {
    DISOWNED.store(true, Relaxed);
}

/// Whether this is a fork of a process that had started CUDA. Here our thread is gone, and CUPTI hangs.
pub fn is_disowned() -> bool {
    DISOWNED.load(Relaxed)
}
