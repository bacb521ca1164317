//! Keeps the job's `nvmlInit` from overlapping the first start of CUPTI.
//!
//! `nvmlInit` takes the lock of `cuInit`, unless CUPTI has ever started in the process. It asks again before it
//! unlocks. So if CUPTI starts meanwhile, the lock is never released, and `cuInit` hangs on every other thread.
//! The call takes tens of milliseconds, but under a microsecond while NVML is open already.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use cupti_sys::Library;

use crate::{guard, guest, sanitizer};

type Function = unsafe extern "C" fn() -> u32;

/// How long the job's calls that have waited for ours get to return.
const GRACE: Duration = Duration::from_millis(20);

/// Held during the shim's calls, since a child that was forked in one would find NVML locked for good.
static IN_CALL: Mutex<()> = Mutex::new(());

/// NVML stays open for as long as this lives.
pub struct Open {
    shutdown: Function,
}

/// Waits for any `nvmlInit` that is under way. It gives `None` if NVML cannot be used.
pub fn open() -> Option<Open> {
    // SAFETY: these are NVML's signatures, and it is kept.
    let (init, shutdown) = unsafe {
        let library = Library::load("libnvidia-ml.so.1".as_ref()).ok()?;
        sanitizer::exempt(&library);
        let functions = (library.function("nvmlInit_v2")).zip(library.function("nvmlShutdown"));
        library.keep();
        functions?
    };
    call(init).then(|| {
        std::thread::sleep(GRACE);
        Open { shutdown }
    })
}

impl Drop for Open {
    fn drop(&mut self) {
        call(self.shutdown);
    }
}

fn call(function: Function) -> bool {
    let _no_forks = guard::lock(&IN_CALL);
    // SAFETY: it takes no argument.
    unsafe { function() == 0 }
}

/// Keeps the shim out of NVML during a fork, unless the fork is NVML's own.
pub fn lock_for_fork() -> Option<MutexGuard<'static, ()>> {
    (!guest::is_bypassed()).then(|| guard::lock_with_timeout(&IN_CALL))?
}
