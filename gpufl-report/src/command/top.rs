//! `gpufl top`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use gpufl_store::Timestamp;

use super::Scope;
use super::output::Output;
use crate::analysis::Analysis;
use crate::math::intervals::Span;
use crate::render::text;
use crate::source::Source;
use crate::top::{Snapshot, show};
use crate::words::time::length;
use crate::words::units::duration;
use crate::{Error, Moment};

const ROWS_ONCE: usize = 10;
/// Newer GPU work may still be on its way to the disk, and its time would show as idle.
const LAG: Duration = Duration::from_secs(2);

const EXAMPLES: &str = "\
Examples:
  gpufl top /var/lib/gpufl
  gpufl top /var/lib/gpufl --window 1m --group-by pod
  gpufl top run1 --once";

/// Watch a running agent or recording, by GPU, process, kernel and source line
#[derive(Debug, clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Top {
    /// Stores that are being written
    #[arg(value_name = "DIR", default_value = "/var/lib/gpufl")]
    dirs: Vec<PathBuf>,
    /// How much of the latest time to show
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = positive, conflicts_with = "since")]
    window: Duration,
    /// The pause between refreshes
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = positive)]
    interval: Duration,
    /// Print the tables once and exit, as when there is no terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    scope: Scope,
}

fn positive(text: &str) -> Result<Duration, String> {
    match length(text)? {
        0 => Err("expected more than no time".into()),
        ns => Ok(Duration::from_nanos(ns.unsigned_abs())),
    }
}

impl Top {
    /// Shows the store until the user quits.
    pub fn run(self) -> Result<ExitCode, Error> {
        let first = self.snapshot()?;
        if self.once || !io::stdout().is_terminal() {
            let output = Output::STDOUT;
            output.write_text(&text::render(
                &first.into_document(ROWS_ONCE),
                output.screen(),
            ))?;
        } else {
            show(first, self.interval, move || self.snapshot())?;
        }
        Ok(ExitCode::SUCCESS)
    }

    fn snapshot(&self) -> Result<Snapshot, Error> {
        let selection = &self.scope.selection;
        // Labels are not checked, since the process that has one may be yet to start.
        let mut source = Source::open_narrowed(&self.dirs, selection, |window| {
            if selection.since.is_some() {
                return window;
            }
            let end = Timestamp(window.end).min(Timestamp::now().before(LAG));
            Span::new(end.before(self.window).0, end.0)
        })?;
        let mut title = format!("gpufl top {}", source.describe());
        if selection.since.is_none() {
            source.selection.since = Some(Moment::At(source.window.start));
            title += &format!(": the last {}", duration(self.window.as_nanos() as f64));
        }
        Ok(Snapshot::new(
            title,
            &Analysis::new(source, &self.scope.group_by)?,
        ))
    }
}
