//! A temporary folder that Ctrl-C and SIGTERM remove too, since it may hold gigabytes.

use std::io;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use tempfile::TempDir;

pub fn create() -> io::Result<TempDir> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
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
