//! A recording in progress, and its end.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use gpufl_abi::control::Tracing;
use gpufl_agent::Pipeline;
use gpufl_sinks::Sinks;
use gpufl_store::{CoverageColumns, Store, Table};

use crate::logging;
use crate::recording::sinks;

pub struct Session {
    pub pipeline: Pipeline,
    pub sinks: Sinks,
    pub folder: PathBuf,
    pub deadline: Option<Instant>,
    pub capture_range: Option<String>,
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
        match gpufl_report::summary(&self.folder) {
            Ok(summary) => drop(std::io::stderr().write_all(summary.as_bytes())),
            Err(error) => logging::say(&error.to_string()),
        }
        if let Some(name) = self
            .capture_range
            .filter(|_| ever_traced(&self.folder) == Some(false))
        {
            tracing::warn!(
                "no NVTX range called {name:?} was opened. Record without --capture-range to see the program's ranges"
            );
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

fn ever_traced(folder: &Path) -> Option<bool> {
    let store = Store::open(&[folder]).ok()?;
    let mut batches = store.scan(Table::Coverage).batches().ok()?.flatten();
    Some(batches.any(|batch| {
        let state = CoverageColumns::new(&batch).state;
        (0..batch.num_rows()).any(|row| state.get(row) == Tracing::Traced.name())
    }))
}
