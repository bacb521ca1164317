//! `gpufl top`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::flags::Scope;
use super::output::{Output, flatten};

const EXAMPLES: &str = "\
Examples:
  gpufl top /var/lib/gpufl
  gpufl top /var/lib/gpufl --window 1m --group-by pod
  gpufl top run1 --once";

/// Watch a running agent or recording, by GPU, process, kernel and source line
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Top {
    /// Stores that are being written
    #[arg(value_name = "DIR", default_value = "/var/lib/gpufl")]
    dirs: Vec<PathBuf>,
    /// How much of the latest time to show
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = crate::values::period, conflicts_with = "since")]
    window: Duration,
    /// The pause between refreshes
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = crate::values::period)]
    interval: Duration,
    /// Print the tables once and exit, as when there is no terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    scope: Scope,
}

impl Top {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let top = gpufl_report::top::Top {
            store: self.scope.stores.open(&self.dirs)?,
            selection: self.scope.selection(),
            last: self.window,
            group_by: self.scope.group_by,
        };
        if self.once || !io::stdout().is_terminal() {
            let output = Output::STDOUT;
            output.write_text(&top.render(output.screen()).map_err(flatten)?)?;
        } else {
            top.show(self.interval).map_err(flatten)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
