//! Cuts samples into profiles that a server will take, and keeps several in flight.
//!
//! Pyroscope 2 holds each request until its next flush, every 500 ms, so one at a time is too slow
//! for more than three ranks.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use gpufl_proto::pprof_encoder::{Encoder, type_name};
use gpufl_store::{Frame, FrameKind, Labels, ProfileType, Stack, StackId, Timestamp};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::client::{Client, ProfileRequest};
use super::labels::ActiveSeries;
use super::series::{Sample, Total};
use crate::cursor::Cursor;
use crate::failure::{Failure, FailureKind};
use crate::net::Endpoint;
use crate::progress::Progress;
use crate::sent::Sent;
use crate::{Error, SinkKind};

/// Before compression. Pyroscope's default burst is 2 MB.
const PROFILE_BYTES: usize = 1 << 20;
/// No request is added once this much is in flight, which keeps near Pyroscope's default rate of
/// 4 MB/s, and bounds memory.
const IN_FLIGHT_BYTES: usize = 2 << 20;
/// Sixteen ranks make about a hundred profiles in ten seconds, which then take two.
const CONCURRENCY: usize = 32;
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
    concurrency: usize,
    /// Whether the last request was settled. Until one is, requests go alone, so that a server in
    /// trouble gets no burst, and can take at most one twice.
    is_healthy: bool,
}

/// What a request in flight holds.
struct Chunk {
    samples: Range<usize>,
    bytes: usize,
    /// The limit on bytes that it was cut to.
    limit: usize,
}

impl Sender {
    pub fn new(endpoint: &Endpoint, shift_ns: i64) -> Result<Self, Error> {
        let config = &endpoint.config;
        let concurrency = match (config.concurrency, endpoint.kind) {
            (Some(chosen), _) => chosen.get().into(),
            // Parca answers at once.
            (None, SinkKind::Parca) => 1,
            (None, _) => CONCURRENCY,
        };
        Ok(Self {
            concurrency,
            is_healthy: false,
            client: Client::new(endpoint)?,
            active: ActiveSeries::new(config.max_series.unwrap_or(MAX_SERIES)),
            shift_ns,
            profile_bytes: config.max_request_bytes.unwrap_or(PROFILE_BYTES),
        })
    }

    /// Sends the samples that are not yet `sent`. `origin` is a unique name for this list of
    /// samples. After each answer, `note` records in the cursor which are sent.
    pub async fn send(
        &mut self,
        endpoint: &Endpoint,
        (samples, stacks): (&[(Sample<'_>, Total)], Stacks<'_>),
        origin: &str,
        mut sent: Sent,
        progress: &mut Progress,
        note: impl Fn(&mut Cursor, Sent),
    ) -> Result<(), Failure> {
        let mut unsent = VecDeque::from_iter(sent.gaps(samples.len()));
        let (mut in_flight, mut in_flight_bytes) = (FuturesUnordered::new(), 0);
        let mut failure = None;
        loop {
            let most = if self.is_healthy { self.concurrency } else { 1 };
            while failure.is_none()
                && in_flight.len() < most
                && in_flight_bytes < IN_FLIGHT_BYTES
                && let Some(gap) = unsent.pop_front()
            {
                let (first, series) = (gap.start, &samples[gap.start].0.series);
                // Pyroscope drops a profile as a duplicate if its series and millisecond match
                // another's. So each profile of an interval gets its own offset in time. The offset
                // is a hash, so a retry has the same one.
                let spread = xxh3_64(origin.as_bytes()).wrapping_add(first as u64) % TIME_SPREAD_MS;
                let start = Timestamp(series.start.0.saturating_add(self.shift_ns))
                    .after(Duration::from_millis(spread));
                let (encoder, count) = self.encode(&samples[gap.clone()], stacks, start);
                if count < gap.len() {
                    unsent.push_front(first + count..gap.end);
                }
                let chunk = Chunk {
                    samples: first..first + count,
                    bytes: encoder.bytes(),
                    limit: self.profile_bytes,
                };
                let outgoing = ProfileRequest {
                    name: type_name(series.profile_type),
                    labels: self
                        .active
                        .admit(series.profile_type, &series.labels, series.start),
                    profile: encoder.finish(),
                    id: xxh3_128(format!("{origin}/{first}/{}", self.shift_ns).as_bytes()),
                };
                in_flight_bytes += chunk.bytes;
                let answer = self.client.send(endpoint, outgoing);
                in_flight.push(async { (chunk, answer.await) });
            }
            // A failure waits for the other answers. The server may have taken those requests, and
            // would get them again.
            let Some((chunk, outcome)) = in_flight.next().await else {
                return failure.map_or(Ok(()), Err);
            };
            in_flight_bytes -= chunk.bytes;
            let is_too_large = |failure: &Failure| failure.kind == FailureKind::TooLarge;
            if chunk.samples.len() > 1 && outcome.as_ref().is_err_and(is_too_large) {
                self.profile_bytes = self.profile_bytes.min(chunk.limit.min(chunk.bytes) / 2);
                unsent.push_front(chunk.samples);
                continue;
            }
            let totals = samples[chunk.samples.clone()].iter();
            let rows = totals.map(|(_, total)| total.rows).sum();
            let recorded = progress.record_outcome(endpoint, outcome, rows, |cursor| {
                sent.insert(chunk.samples);
                note(cursor, sent.clone());
            });
            if let Err(new) = recorded {
                // Keep the longest wait that the server asked for.
                failure = failure.into_iter().chain([new]).max_by_key(Failure::wait);
            }
            self.is_healthy = failure.is_none();
        }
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
