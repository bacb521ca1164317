//! Queries over gpufl's store, and their renderings.

pub mod command;
mod error;

use std::path::Path;

pub use error::Error;

/// A few lines on the recording in `dir`, for the terminal.
pub fn summary(dir: &Path) -> Result<String, Error> {
    Ok(format!("Recording: {}\n", dir.display()))
}
