//! A temporary folder that signals remove too, since it may hold gigabytes.

use std::io;

use nix::sys::signal::{SigHandler, Signal, signal};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use tempfile::TempDir;

pub fn create() -> io::Result<TempDir> {
    let stopping = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP].into_iter();
    // One that is ignored, as under `nohup`, stays so.
    let heeded = stopping.filter(|&it| {
        // SAFETY: ignoring a signal runs no code.
        let before = unsafe { signal(it, SigHandler::SigIgn) };
        !matches!(before, Ok(SigHandler::SigIgn))
    });
    let mut signals = Signals::new(heeded.map(|it| it as i32))?;
    let folder = TempDir::with_prefix("gpufl-")?;
    let path = folder.path().to_owned();
    std::thread::Builder::new().spawn(move || {
        for signal in signals.forever() {
            // Other threads may still be adding files.
            let _ = (0..3).find(|_| std::fs::remove_dir_all(&path).is_ok());
            let _ = emulate_default_handler(signal);
        }
    })?;
    Ok(folder)
}
