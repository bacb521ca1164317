//! Sends `aggregates` as profiles, one to a request: Pyroscope may take part of a request that has
//! several, and fail it all the same.

mod labels;
mod lookups;
mod series;
mod wire;

use std::time::Duration;

use gpufl_report::View;
use gpufl_report::pprof::{Encoder, type_name};
use gpufl_store::{Batches, Frame, FrameKind, Labels, Part, RecordBatch, Store, Timestamp};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use self::labels::ActiveSeries;
use self::lookups::Lookups;
use self::series::{Sample, Total, samples};
use self::wire::{Outgoing, Wire};
use crate::Error;
use crate::cursor::{Position, Run};
use crate::failure::{Failure, Verdict};
use crate::net::Endpoint;
use crate::progress::Progress;

/// The most rows that are in memory at a time.
const RUN_ROWS: u64 = 20_000;
/// Before compression. Pyroscope's default burst is 2 MB.
const PROFILE_BYTES: usize = 1 << 20;
/// Pyroscope's default limit is 16,000.
const PROFILE_SAMPLES: usize = 10_000;
/// Pyroscope's default limit is 5,000 for a tenant.
const MAX_SERIES: usize = 1000;
/// A prime number of milliseconds, within an interval.
const TIME_SPREAD_MS: u64 = 7919;

pub(crate) struct ProfileSink {
    wire: Wire,
    lookups: Lookups,
    active: ActiveSeries,
    view: View,
    shift_ns: i64,
    /// Lowered when the server finds a profile too large.
    profile_bytes: usize,
}

impl ProfileSink {
    pub fn new(endpoint: &Endpoint, shift_ns: i64) -> Result<Self, Error> {
        let config = &endpoint.config;
        Ok(Self {
            wire: Wire::new(endpoint)?,
            lookups: Lookups::default(),
            active: ActiveSeries::new(config.max_series.unwrap_or(MAX_SERIES)),
            view: config.frames.map(|frames| frames.0).unwrap_or_default(),
            shift_ns,
            profile_bytes: config.max_request_bytes.unwrap_or(PROFILE_BYTES),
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
            let batches = reader.take(position.run.map_or(RUN_ROWS, |run| run.rows))?;
            let rows = batches.iter().map(|batch| batch.num_rows() as u64).sum();
            if rows == 0 {
                return Ok(());
            }
            // With other labels the samples are others, and only starting over loses none.
            let run = position
                .run
                .filter(|run| run.shape == shape && run.rows == rows);
            position.run = Some(run.unwrap_or(Run {
                rows,
                shape,
                samples_done: 0,
            }));
            if run.is_none() {
                progress.set(part, position);
            }
            self.lookups
                .load(store, part.segment(), &batches, self.view)?;
            self.send_run(endpoint, part, &batches, position, progress)
                .await?;
            position = Position {
                row: position.row + rows,
                ..Position::default()
            };
            progress.set(part, position);
        }
    }

    async fn send_run(
        &mut self,
        endpoint: &Endpoint,
        part: &Part,
        batches: &[RecordBatch],
        position: Position,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let Some(mut run) = position.run else {
            return Ok(());
        };
        let samples = samples(batches, &self.lookups, endpoint.config.labels.as_deref());
        let origin = format!(
            "{}/{}",
            part.segment(),
            part.first_row().unwrap_or(0) + position.row
        );
        while let Some(rest @ [(first, _), ..]) = samples.get(run.samples_done..) {
            let series = &first.series;
            // Pyroscope takes profiles of one series and millisecond for copies of each other. So
            // the parts of an interval differ in time, and a repeated request does not.
            let spread =
                xxh3_64(origin.as_bytes()).wrapping_add(run.samples_done as u64) % TIME_SPREAD_MS;
            let start = Timestamp(series.start.0.saturating_add(self.shift_ns))
                .after(Duration::from_millis(spread));
            let (encoder, count) = self.encode(rest, start);
            let bytes = encoder.bytes();
            let outgoing = Outgoing {
                name: type_name(series.profile_type),
                labels: self
                    .active
                    .admit(series.profile_type, &series.labels, series.start),
                profile: encoder.finish(),
                id: xxh3_128(format!("{origin}/{}/{}", run.samples_done, self.shift_ns).as_bytes()),
            };
            let outcome = self.wire.send(endpoint, outgoing).await;
            if count > 1
                && outcome
                    .as_ref()
                    .is_err_and(|failure| failure.verdict == Verdict::TooLarge)
            {
                self.profile_bytes = self.profile_bytes.min(bytes) / 2;
                continue;
            }
            run.samples_done += count;
            let rows = rest[..count].iter().map(|(_, total)| total.rows).sum();
            progress.settle(
                endpoint,
                outcome,
                rows,
                part,
                Position {
                    run: Some(run),
                    ..position
                },
            )?;
        }
        Ok(())
    }

    /// Encodes the first of `samples`, and as many more of its series as fit.
    fn encode(&self, samples: &[(Sample<'_>, Total)], start: Timestamp) -> (Encoder, usize) {
        let series = &samples[0].0.series;
        let end = start.after(Duration::from_nanos(series.duration_ns));
        let mut encoder = Encoder::new(series.profile_type, start, end);
        let missing = [Frame::new(FrameKind::Marker, "[stack not stored]")];
        let mut count = 0;
        for (sample, total) in samples
            .iter()
            .take(PROFILE_SAMPLES)
            .take_while(|(sample, _)| sample.series == *series)
        {
            let frames = self
                .lookups
                .stacks
                .get(&sample.stack)
                .map_or(&missing[..], |stack| stack.frames());
            encoder.add(
                sample.process,
                frames,
                sample.operation,
                &Labels::new(),
                total.value,
            );
            count += 1;
            if encoder.bytes() >= self.profile_bytes {
                break;
            }
        }
        (encoder, count)
    }
}

/// Cuts a part's batches into runs of exact lengths, which the roll into Parquet does not change.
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
