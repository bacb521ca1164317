//! `gpufl push`: sends a recording once.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{bail, ensure};
use gpufl_sinks::{PushOptions, SinkStatus, SinksConfig};

use super::flags::SinkArgs;
use crate::values;

/// Send a recording to a back end
#[derive(Clone, Debug, clap::Args)]
#[command(after_help = "Examples:
  gpufl push run1 --pyroscope http://localhost:4040 --as-now
  gpufl push run1 --upload s3://profiles/gpufl --sink-option upload.raw=true")]
pub struct Push {
    /// The recording, or an agent's store
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Move profiles in time so that the recording ends now, for servers that refuse old data
    #[arg(long)]
    as_now: bool,
    /// Send everything, even what this back end was sent before
    #[arg(long)]
    again: bool,
    /// Give up on a back end that has taken nothing for this long
    #[arg(long, value_name = "D", default_value = "15s", value_parser = values::duration)]
    retry_for: Duration,
    #[command(flatten)]
    sinks: SinkArgs,
}

impl Push {
    /// Sends, and says on stderr how each back end did. It fails unless all have everything.
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let config = self.sinks.resolve(SinksConfig::default())?;
        ensure!(
            !config.is_empty(),
            "say where to send it, with --parca, --pyroscope, --otlp, --arrow-flight or --upload"
        );
        let options = PushOptions {
            as_now: self.as_now,
            again: self.again,
            retry_for: self.retry_for,
        };
        let statuses = gpufl_sinks::push(&self.directory, &config, options)?;
        for status in &statuses {
            if status.is_complete() && status.counters.sent_rows == 0 && !self.again {
                eprintln!("{status} (nothing is new; --again sends everything)");
            } else {
                eprintln!("{status}");
            }
        }
        if statuses.iter().all(SinkStatus::is_complete) {
            Ok(ExitCode::SUCCESS)
        } else if statuses.iter().any(|it| it.counters.too_old_rows > 0) {
            bail!(
                "the server refuses data this old; add --as-now --again to send it with today's times"
            )
        } else if statuses.iter().all(|status| status.finished) {
            bail!("some data was refused or lost")
        } else {
            bail!("not everything was sent; the same command goes on from where this one stopped")
        }
    }
}
