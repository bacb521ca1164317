//! `gpufl push`: sends a recording once.

use std::path::PathBuf;
use std::time::Duration;

use gpufl_store::{AGGREGATE_INTERVAL, AggregateColumns, Store, Table, Timestamp};

use crate::driver::Mode;
use crate::{Error, SinkArgs, SinkStatus, Sinks, SinksConfig, values};

/// Send a recording to a back end
#[derive(Clone, Debug, clap::Args)]
#[command(after_help = "Examples:
  gpufl push run1 --pyroscope http://localhost:4040 --as-now
  gpufl push run1 --upload s3://profiles/gpufl --sink-option upload.raw=true")]
pub struct PushArgs {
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

impl PushArgs {
    /// Sends, and says on stderr how each back end did. It fails unless all have everything.
    pub fn run(self) -> Result<(), Error> {
        let config = self.sinks.resolve(SinksConfig::default())?;
        if config.is_empty() {
            let flags = "--parca, --pyroscope, --otlp, --arrow-flight or --upload";
            return Err(Error::Config(format!("say where to send it, with {flags}")));
        }
        let store = Store::open(&[&self.directory])?;
        let shift_ns = if self.as_now {
            shift_to_now(&store)?
        } else {
            0
        };
        let mode = Mode {
            shift_ns,
            again: self.again,
            patience: Some(self.retry_for),
        };
        let statuses = Sinks::start_in(mode, &self.directory, &config)?.finish(Duration::MAX);
        for status in &statuses {
            let idle = status.is_complete() && status.counters.sent_rows == 0 && !self.again;
            eprintln!(
                "{status}{}",
                if idle {
                    " (nothing is new; --again sends everything)"
                } else {
                    ""
                }
            );
        }
        let advice = if statuses.iter().all(SinkStatus::is_complete) {
            return Ok(());
        } else if statuses
            .iter()
            .any(|status| status.counters.too_old_rows > 0)
        {
            "the server refuses data this old; add --as-now --again to send it with today's times"
        } else if statuses.iter().all(|status| status.finished) {
            "some data was refused or lost"
        } else {
            "not everything was sent; the same command goes on from where this one stopped"
        };
        Err(Error::Undelivered(advice.into()))
    }
}

fn shift_to_now(store: &Store) -> Result<i64, Error> {
    Ok(end_of_aggregates(store)?.map_or(0, |end| Timestamp::now().0.saturating_sub(end.0)))
}

pub(crate) fn end_of_aggregates(store: &Store) -> gpufl_store::Result<Option<Timestamp>> {
    let mut last = None;
    for batch in store
        .scan(Table::Aggregates)
        .columns(&["start"])
        .batches()?
    {
        let batch = batch?;
        let starts = AggregateColumns::new(&batch).start;
        last = last.max((0..batch.num_rows()).map(|row| starts.get(row)).max());
    }
    Ok(last.map(|last| last.after(AGGREGATE_INTERVAL)))
}
