//! Sends `aggregates` as profiles, one to a request: Pyroscope may take part of a request that has
//! several, and fail it all the same.

mod client;
mod idle;
mod labels;
mod lookups;
mod sender;
mod series;

use std::path::Path;

use gpufl_query::View;
use gpufl_store::{Batches, Part, RecordBatch, Store};
use xxhash_rust::xxh3::xxh3_64;

use self::idle::IdleSource;
pub(crate) use self::idle::end_of_aggregates;
use self::lookups::Lookups;
use self::sender::Sender;
use self::series::samples;
use crate::Error;
use crate::cursor::{Cursor, Position, Run};
use crate::failure::Failure;
use crate::net::Endpoint;
use crate::progress::Progress;

/// The most rows that are in memory at a time.
const RUN_ROWS: u64 = 20_000;

pub(crate) struct ProfileSink {
    sender: Sender,
    lookups: Lookups,
    view: View,
}

impl ProfileSink {
    pub fn new(endpoint: &Endpoint, shift_ns: i64) -> Result<Self, Error> {
        Ok(Self {
            sender: Sender::new(endpoint, shift_ns)?,
            lookups: Lookups::default(),
            view: endpoint
                .config
                .frames
                .map(|frames| frames.0)
                .unwrap_or_default(),
        })
    }

    pub async fn send(
        &mut self,
        endpoint: &Endpoint,
        store: &Store,
        part: &Part,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let shape = xxh3_64(format!("{:?}", endpoint.config.labels).as_bytes());
        let mut position = progress.position(part);
        let mut reader = RunReader {
            batches: part.batches_from(position.row),
            rest: None,
        };
        loop {
            let batches = reader.take(position.run.as_ref().map_or(RUN_ROWS, |run| run.rows))?;
            let rows = batches.iter().map(|batch| batch.num_rows() as u64).sum();
            if rows == 0 {
                return Ok(());
            }
            // If the label settings have changed, so has the list of samples. Start the run again,
            // since resuming could skip some.
            let run = position
                .run
                .filter(|run| run.shape == shape && run.rows == rows);
            let is_new = run.is_none();
            position.run = Some(run.unwrap_or(Run {
                rows,
                shape,
                sent: Default::default(),
            }));
            if is_new {
                progress.set(part, position.clone());
            }
            self.lookups
                .load(store, part.segment(), &batches, self.view)?;
            self.send_run(endpoint, part, &batches, &position, progress)
                .await?;
            position = Position {
                row: position.row + rows,
                ..Position::default()
            };
            progress.set(part, position.clone());
        }
    }

    /// Sends `gpu-idle`, which is computed from the raw events of the store at `directory`.
    pub async fn send_idle(
        &mut self,
        endpoint: &Endpoint,
        (store, directory): (&Store, &Path),
        is_last: bool,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let view = self.view;
        let source = IdleSource {
            store,
            directory,
            view,
        };
        source
            .send(&mut self.sender, endpoint, is_last, progress)
            .await
    }

    async fn send_run(
        &mut self,
        endpoint: &Endpoint,
        part: &Part,
        batches: &[RecordBatch],
        position: &Position,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let Some(run) = &position.run else {
            return Ok(());
        };
        let samples = samples(batches, &self.lookups, endpoint.config.labels.as_deref());
        let origin = format!(
            "{}/{}",
            part.segment(),
            part.first_row().unwrap_or(0) + position.row
        );
        let note = |cursor: &mut Cursor, sent| {
            let run = Some(Run { sent, ..*run });
            cursor.set(part, Position { run, ..*position });
        };
        self.sender
            .send(
                endpoint,
                (&samples, &|kind| self.lookups.stacks(kind)),
                &origin,
                run.sent.clone(),
                progress,
                note,
            )
            .await
    }
}

/// Cuts a part's batches into runs of exact lengths. Batch boundaries cannot be used, since they
/// change when the part is rolled into Parquet.
struct RunReader {
    batches: Batches,
    rest: Option<RecordBatch>,
}

impl RunReader {
    fn take(&mut self, mut rows: u64) -> gpufl_store::Result<Vec<RecordBatch>> {
        let mut taken = Vec::new();
        while rows > 0
            && let Some(batch) = self.rest.take().map(Ok).or_else(|| self.batches.next())
        {
            let batch = batch?;
            let used = batch.num_rows().min(rows as usize);
            self.rest =
                (used < batch.num_rows()).then(|| batch.slice(used, batch.num_rows() - used));
            taken.push(batch.slice(0, used));
            rows -= used as u64;
        }
        Ok(taken)
    }
}
