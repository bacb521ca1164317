//! The subcommands that read recordings. None needs root or a GPU.

use std::process::ExitCode;

use crate::Error;

/// A subcommand that reads recordings.
#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Say where the GPU's time went, why it was idle, and what to change
    Report,
}

impl Command {
    /// Runs it, and gives the process's exit status.
    pub fn run(self) -> Result<ExitCode, Error> {
        Err(Error::Usage("the store has no reader yet".into()))
    }
}
