//! The subcommands that read recordings. None needs root or a GPU.

mod diff;
mod export;
mod flags;
mod fleet;
mod output;
mod report;
mod scratch;
mod stores;
mod top;

use std::process::ExitCode;

use gpufl_query::Error;

use crate::logging;

/// The status for wrong options, which clap exits with too.
const USAGE: u8 = 2;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say where the GPU's time went, why it was idle, and what to change
    Report(report::Report),
    /// Write a recording in another tool's format
    Export(export::Export),
    /// Say what changed between two recordings, or two selections from one store
    Diff(diff::Diff),
    /// Watch a running agent or recording, by GPU, process, kernel and source line
    Top(top::Top),
    /// Rank the jobs and source lines of many hosts by GPU-hours used and wasted
    Fleet(fleet::Fleet),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let result = match self {
            Self::Report(command) => command.run(),
            Self::Export(command) => command.run(),
            Self::Diff(command) => command.run(),
            Self::Top(command) => command.run(),
            Self::Fleet(command) => command.run(),
        };
        result.or_else(|error| {
            let (message, status) = match error.downcast_ref() {
                Some(Error::Usage(message)) => (message, USAGE.into()),
                Some(Error::EmptySelection(message)) => (message, ExitCode::FAILURE),
                _ => return Err(error),
            };
            // These quote the profiled program's labels, whose line breaks must be escaped too.
            logging::say(&gpufl_report::plain(message));
            Ok(status)
        })
    }
}
