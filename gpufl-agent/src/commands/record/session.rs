//! A recording in progress, and its end.

use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use gpufl_sinks::Sinks;

use crate::commands::sinks;
use crate::pipeline::Pipeline;
use crate::{heap, logging};

pub struct Session {
    pub pipeline: Pipeline,
    pub sinks: Sinks,
    pub folder: PathBuf,
    pub deadline: Option<Instant>,
}

impl Session {
    pub fn is_over(&self) -> bool {
        self.deadline
            .is_some_and(|deadline| Instant::now() >= deadline)
            || self.pipeline.has_failed()
    }

    /// Prints the summary. Returns whether the recording is whole.
    pub fn finish(self) -> bool {
        let stopped = self.pipeline.stop();
        heap::release();
        match gpufl_report::summary(&self.folder) {
            Ok(summary) => drop(std::io::stderr().write_all(summary.as_bytes())),
            Err(error) => logging::say(&error.to_string()),
        }
        sinks::finish(
            self.sinks,
            "`gpufl push` with the same flags sends the rest",
        );
        stopped
            .inspect_err(|error| logging::say(&format!("{error:#}")))
            .is_ok()
    }
}
