//! Cuts samples into profiles that a server will take, and sends them one by one.

use std::collections::HashMap;
use std::time::Duration;

use gpufl_proto::pprof_encoder::{Encoder, type_name};
use gpufl_store::{Frame, FrameKind, Labels, ProfileType, Stack, StackId, Timestamp};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::client::{Client, ProfileRequest};
use super::labels::ActiveSeries;
use super::series::{Sample, Total};
use crate::Error;
use crate::cursor::Cursor;
use crate::failure::{Failure, FailureKind};
use crate::net::Endpoint;
use crate::progress::Progress;

/// Before compression. Pyroscope's default burst is 2 MB.
const PROFILE_BYTES: usize = 1 << 20;
/// Pyroscope's default limit is 16,000.
const PROFILE_SAMPLES: usize = 10_000;
/// Pyroscope's default limit is 5,000 for a tenant.
const MAX_SERIES: usize = 1000;
/// The range of those offsets in time that keep profiles distinct: a prime, and less than an
/// interval of `aggregates`.
const TIME_SPREAD_MS: u64 = 7919;

/// The stacks, with the frames that a type of profile shows.
type Stacks<'a> = &'a dyn Fn(ProfileType) -> &'a HashMap<StackId, Stack>;

pub(super) struct Sender {
    client: Client,
    active: ActiveSeries,
    shift_ns: i64,
    /// Lowered when the server finds a profile too large.
    profile_bytes: usize,
}

impl Sender {
    pub fn new(endpoint: &Endpoint, shift_ns: i64) -> Result<Self, Error> {
        let config = &endpoint.config;
        Ok(Self {
            client: Client::new(endpoint)?,
            active: ActiveSeries::new(config.max_series.unwrap_or(MAX_SERIES)),
            shift_ns,
            profile_bytes: config.max_request_bytes.unwrap_or(PROFILE_BYTES),
        })
    }

    /// Sends all samples but the first `done`. `origin` is a unique name for this list of samples.
    /// After each request, `note` records in the cursor how many are done.
    pub async fn send(
        &mut self,
        endpoint: &Endpoint,
        (samples, stacks): (&[(Sample<'_>, Total)], Stacks<'_>),
        origin: &str,
        mut done: usize,
        progress: &mut Progress,
        note: impl Fn(&mut Cursor, usize),
    ) -> Result<(), Failure> {
        while let Some(rest @ [(first, _), ..]) = samples.get(done..) {
            let series = &first.series;
            // Pyroscope drops a profile as a duplicate if its series and millisecond match
            // another's. So each profile of an interval gets its own offset in time. The offset is
            // a hash, so a retry has the same one.
            let spread = xxh3_64(origin.as_bytes()).wrapping_add(done as u64) % TIME_SPREAD_MS;
            let start = Timestamp(series.start.0.saturating_add(self.shift_ns))
                .after(Duration::from_millis(spread));
            let (encoder, count) = self.encode(rest, stacks, start);
            let bytes = encoder.bytes();
            let outgoing = ProfileRequest {
                name: type_name(series.profile_type),
                labels: self
                    .active
                    .admit(series.profile_type, &series.labels, series.start),
                profile: encoder.finish(),
                id: xxh3_128(format!("{origin}/{done}/{}", self.shift_ns).as_bytes()),
            };
            let outcome = self.client.send(endpoint, outgoing).await;
            if count > 1
                && outcome
                    .as_ref()
                    .is_err_and(|failure| failure.kind == FailureKind::TooLarge)
            {
                self.profile_bytes = self.profile_bytes.min(bytes) / 2;
                continue;
            }
            done += count;
            let rows = rest[..count].iter().map(|(_, total)| total.rows).sum();
            progress.record_outcome(endpoint, outcome, rows, |cursor| note(cursor, done))?;
        }
        Ok(())
    }

    /// Encodes the first of `samples`, and as many more of its series as fit.
    fn encode(
        &self,
        samples: &[(Sample<'_>, Total)],
        stacks: Stacks<'_>,
        start: Timestamp,
    ) -> (Encoder, usize) {
        let series = &samples[0].0.series;
        let end = start.after(Duration::from_nanos(series.duration_ns));
        let mut encoder = Encoder::new(series.profile_type, start, end);
        let missing = [Frame::new(FrameKind::Marker, "[stack not stored]")];
        let stacks = stacks(series.profile_type);
        let mut count = 0;
        for (sample, total) in samples
            .iter()
            .take(PROFILE_SAMPLES)
            .take_while(|(sample, _)| sample.series == *series)
        {
            let frames = stacks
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
