//! Turns one file into sums by call site, and into bare events for the timeline.

use foldhash::HashMap;
use gpufl_store::{Attribution, Part, ProfileType, RecordBatch, Table, Timestamp};

use super::audit::span_of;
use super::plan::Plan;
use super::windows::Windows;
use crate::Error;
use crate::key::{Detail, Details, Key, SHAPE_COLUMNS};
use crate::math::intervals::Span;
use crate::source::columns::{CachedColumn, column};
use crate::source::rows::Rows;
use crate::source::{INTERVAL_NS, Name, Source};
use crate::timeline::Event;
use crate::totals::Sums;

/// Events are hashed by stream into this many runs. A stream's rows come nearly in order, so each
/// run needs little sorting.
const RUNS: usize = 61;
/// The most events in a run. The allocator reuses blocks of this size, but maps larger ones anew.
const RUN_EVENTS: usize = 16 << 10;

#[derive(Default)]
pub struct Decoded {
    pub entries: Vec<(Key, Sums)>,
    /// Each is in order of start. Their sites are indices into `entries`.
    pub runs: Vec<Vec<Event>>,
    /// The weights of all rows, selected or not, by the time that they count in. A time may come more than once.
    pub counts: Vec<(Span, f64)>,
}

/// A file that is partly read.
struct Decoder {
    decoded: Decoded,
    sites: HashMap<Key, u32>,
    /// For each site, the one that followed it last time. A job repeats itself, so this guess saves
    /// the hash lookup for most rows.
    successors: Vec<u32>,
    last_site: usize,
    open_runs: Vec<Vec<Event>>,
}

/// The columns that `decode` reads, of which `table` has some.
pub fn columns(source: &Source, table: Table, plan: &Plan) -> Vec<&'static str> {
    let mut names = Vec::from(Rows::COLUMNS);
    names.extend(["weight", "attribution", "bytes", "freed", "period_ns"]);
    names.extend([
        "profile_type",
        "count",
        "value",
        "overlap_ns",
        "estimated",
        "samples",
        "launched",
    ]);
    if !source.overlaps.is_empty() {
        names.push("recording_id");
    }
    if plan.timeline {
        names.extend(["tid", "stream"]);
    }
    match table {
        Table::Kernels if plan.details => names.extend(SHAPE_COLUMNS),
        _ => names.extend(["source", "destination", "memory", "domain"]),
    }
    names
}

#[inline]
fn weighted(value: u64, weight: f64) -> u64 {
    if weight == 1.0 {
        value
    } else {
        (value as f64 * weight).round() as u64
    }
}

pub fn decode(
    source: &Source,
    part: &Part,
    plan: &Plan,
    windows: &Windows,
) -> Result<Decoded, Error> {
    let mut decoder = Decoder {
        decoded: Decoded::default(),
        sites: HashMap::default(),
        successors: Vec::new(),
        last_site: 0,
        open_runs: vec![Vec::new(); RUNS],
    };
    for batch in part.batches() {
        decoder.add(source, part, &batch?, plan, windows);
    }
    (0..RUNS).for_each(|run| decoder.close_run(run, 0));
    Ok(decoder.decoded)
}

impl Decoder {
    #[inline(always)]
    fn site(&mut self, key: Key) -> usize {
        self.last_site = match self.successors.get(self.last_site) {
            Some(&guess) if self.decoded.entries[guess as usize].0 == key => guess as usize,
            _ => self.look_up(key),
        };
        self.last_site
    }

    #[inline(never)]
    fn look_up(&mut self, key: Key) -> usize {
        let site = *self.sites.entry(key).or_insert_with(|| {
            self.decoded.entries.push((key, Sums::default()));
            self.successors.push(0);
            self.successors.len() as u32 - 1
        });
        self.successors[self.last_site] = site;
        site as usize
    }

    fn close_run(&mut self, run: usize, next_capacity: usize) {
        let next = Vec::with_capacity(next_capacity);
        let mut events = std::mem::replace(&mut self.open_runs[run], next);
        if !events.is_empty() {
            events.sort_by_key(|event| event.span.start);
            self.decoded.runs.push(events);
        }
    }

    fn add(
        &mut self,
        source: &Source,
        part: &Part,
        batch: &RecordBatch,
        plan: &Plan,
        windows: &Windows,
    ) {
        let (table, time_range) = (part.segment().table, source.time_range_of(part));
        let on_timeline = plan.timeline
            && !matches!(
                table,
                Table::Allocations | Table::UntimedLaunches | Table::Ranges | Table::Stalls
            );
        let mut rows = Rows::new(source, table, batch);
        let mut details = Details::new(source, table, batch, plan.details);
        let mut attributions = CachedColumn::new(batch, "attribution");
        let weights = column::<f64>(batch, "weight");
        let periods = column::<u64>(batch, "period_ns");
        let counts = column::<u64>(batch, "count").or(column::<u64>(batch, "samples"));
        let amounts =
            column::<Option<u64>>(batch, "bytes").or(column::<Option<u64>>(batch, "value"));
        let overlaps = column::<Option<u64>>(batch, "overlap_ns");
        let estimates = column::<bool>(batch, "estimated");
        let launches = column::<Option<Timestamp>>(batch, "launched");
        let streams = column::<u32>(batch, "stream");
        let tids = column::<Option<u32>>(batch, "tid");
        let mut last_during = (None, None);

        for row in 0..batch.num_rows() {
            let start = rows.times.start(row);
            let mut weight = weights.map_or(1.0, |weights| weights.get(row));
            let launched = launches.and_then(|times| times.get(row)).map(|time| time.0);
            let (origin, mut selected) = rows.origin(row);
            let recording = part.segment().recording;
            let window = (weight != 1.0 && table.is_extrapolated())
                .then(|| windows.at(recording, origin.process, launched.unwrap_or(start)))
                .flatten();
            let (time, factor) = window
                .map_or((span_of(start.div_euclid(INTERVAL_NS)), 1.0), |it| {
                    (it.stands_for, it.factor)
                });
            match self.decoded.counts.last_mut() {
                Some((last, count)) if *last == time => *count += weight.max(0.0) * factor,
                _ => self.decoded.counts.push((time, weight.max(0.0) * factor)),
            }
            let mut summed = selected && time_range.contains(start);
            if !summed && !on_timeline && window.is_none() || rows.is_duplicate(row) {
                continue;
            }
            if let Some(during) = &plan.during {
                if last_during.0 != Some(origin.process) {
                    last_during = (Some(origin.process), during.get(&origin.process));
                }
                match last_during.1 {
                    Some(spans) if !spans.touches(Span::lasting(start, 1)) => {
                        // Its work still keeps the GPU from being idle for another process.
                        if !on_timeline || !Table::GPU_WORK.contains(&table) {
                            continue;
                        }
                        (selected, summed, weight) = (false, false, 1.0);
                    }
                    Some(_) if table != Table::CpuSamples => weight = 1.0,
                    _ => {}
                }
            }
            let is_estimate = weight != 1.0 || estimates.is_some_and(|it| it.get(row));
            if let Some(window) = window.filter(|_| is_estimate) {
                weight *= window.factor_in(time_range);
                summed = selected && weight > 0.0;
            }
            if !summed && !on_timeline {
                continue;
            }
            let key = Key {
                origin,
                detail: details.get(row),
                selected,
                weighted: is_estimate,
                attribution: attributions.get(row, |text| {
                    text.and_then(Attribution::from_name)
                        .unwrap_or(Attribution::Exact)
                }),
            };
            let site = self.site(key);
            let duration = periods
                .map(|periods| periods.get(row))
                .or(rows.times.duration(row));
            let amount = amounts.and_then(|amounts| amounts.get(row)).unwrap_or(0);
            let mut span = Span::lasting(start, duration.unwrap_or(0));
            if summed {
                let sums = &mut self.decoded.entries[site].1;
                sums.count += weight * counts.map_or(1.0, |counts| counts.get(row) as f64);
                sums.amount = sums.amount.saturating_add(weighted(amount, weight));
                sums.starts = sums.starts.hull(Span::new(start, start));
                sums.end = sums.end.max(Some(span.end));
                sums.ns = sums
                    .ns
                    .saturating_add(weighted(duration.unwrap_or(0), weight));
                match duration {
                    None => sums.untimed += weight,
                    Some(ns) if table == Table::Kernels && plan.details => {
                        sums.durations.add(ns, weight)
                    }
                    Some(_) => {}
                }
            }
            match key.detail {
                _ if !on_timeline || duration.is_none() => continue,
                Detail::Aggregate(Some(ProfileType::GpuTime)) if summed => {
                    let overlap = overlaps.and_then(|it| it.get(row)).unwrap_or(0);
                    span = Span::lasting(start, amount.saturating_sub(overlap))
                }
                Detail::Aggregate(_) => continue,
                Detail::CpuSample => span = Span::lasting(start, weighted(span.ns(), weight)),
                _ => {}
            }
            let stream = streams.map_or(0, |streams| streams.get(row));
            let device = origin.device.map_or(0, Name::index) << 8;
            let run = (origin.process.0 as usize ^ device).wrapping_add(stream as usize) % RUNS;
            if self.open_runs[run].len() == RUN_EVENTS {
                self.close_run(run, RUN_EVENTS);
            }
            self.open_runs[run].push(Event {
                span,
                launched: launched.unwrap_or(Event::UNKNOWN),
                site: site as u32,
                tid: tids.and_then(|tids| tids.get(row)).unwrap_or(0),
                blocks: match key.detail {
                    Detail::Kernel(Some(shape)) => shape.blocks().try_into().unwrap_or(u32::MAX),
                    _ => 0,
                },
                range: origin.range,
            });
        }
    }
}
