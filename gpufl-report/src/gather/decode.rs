//! Turns one file into sums by call site, and into bare events for the timeline.

use foldhash::HashMap;
use gpufl_store::{Attribution, Part, ProfileType, RecordBatch, Table, Timestamp};

use super::Plan;
use super::key::{Detail, Details, Key, SHAPE_COLUMNS};
use crate::Error;
use crate::math::intervals::Span;
use crate::math::sketch::Sketch;
use crate::source::{Memo, Name, Rows, Source, column};
use crate::timeline::Event;

/// Each stream's rows come in order or nearly so. Spread over this many runs, they need little sorting.
const RUNS: usize = 61;

/// Weighted sums.
#[derive(Clone, Debug, Default)]
pub struct Sums {
    pub count: f64,
    /// The part of `count` that has no valid duration.
    pub untimed: f64,
    pub ns: u64,
    /// Bytes, or an aggregate's value.
    pub amount: u64,
    /// From the first start to the last.
    pub starts: Span,
    pub end: Option<i64>,
    pub durations: Sketch,
}

pub struct Decoded {
    pub entries: Vec<(Key, Sums)>,
    /// Each is in order of start. Their sites are indices into `entries`.
    pub runs: Vec<Vec<Event>>,
}

/// The columns that `decode` reads, of which `table` has some.
pub fn columns(table: Table, plan: &Plan) -> Vec<&'static str> {
    let mut names = Vec::from(Rows::COLUMNS);
    names.extend(["weight", "attribution", "bytes", "freed", "period_ns"]);
    names.extend(["profile_type", "count", "value", "estimated", "samples"]);
    if plan.timeline {
        names.extend(["launched", "tid", "stream"]);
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

pub fn decode(source: &Source, part: &Part, plan: &Plan) -> Result<Decoded, Error> {
    let mut decoded = Decoded {
        entries: Vec::new(),
        runs: vec![Vec::new(); RUNS],
    };
    let mut sites = HashMap::default();
    for batch in part.batches() {
        decoded.add(source, part, &batch?, plan, &mut sites);
    }
    decoded.runs.retain(|run| !run.is_empty());
    for run in &mut decoded.runs {
        run.sort_by_key(|event| event.span.start);
    }
    Ok(decoded)
}

impl Decoded {
    fn add(
        &mut self,
        source: &Source,
        part: &Part,
        batch: &RecordBatch,
        plan: &Plan,
        sites: &mut HashMap<Key, u32>,
    ) {
        let (table, window) = (part.segment().table, source.window_of(part));
        let on_timeline = plan.timeline
            && !matches!(
                table,
                Table::Allocations | Table::UntimedLaunches | Table::Ranges | Table::Stalls
            );
        let mut rows = Rows::new(source, table, batch);
        let mut details = Details::new(source, table, batch, plan);
        let mut attributions = Memo::new(batch, "attribution");
        let weights = column::<f64>(batch, "weight");
        let periods = column::<u64>(batch, "period_ns");
        let counts = column::<u64>(batch, "count").or(column::<u64>(batch, "samples"));
        let amounts =
            column::<Option<u64>>(batch, "bytes").or(column::<Option<u64>>(batch, "value"));
        let estimates = column::<bool>(batch, "estimated");
        let launches = column::<Option<Timestamp>>(batch, "launched");
        let streams = column::<u32>(batch, "stream");
        let tids = column::<Option<u32>>(batch, "tid");

        for row in 0..batch.num_rows() {
            let start = rows.times.start(row);
            let (origin, selected) = rows.origin(row);
            let summed = selected && window.contains(start);
            if !summed && !on_timeline {
                continue;
            }
            let weight = weights.map_or(1.0, |weights| weights.get(row));
            let key = Key {
                origin,
                detail: details.get(row),
                selected,
                thinned: weight != 1.0 || estimates.is_some_and(|estimates| estimates.get(row)),
                attribution: attributions.get(row, |text| {
                    text.and_then(Attribution::from_name)
                        .unwrap_or(Attribution::Exact)
                }),
            };
            let site = match sites.get(&key) {
                Some(known) => *known,
                None => {
                    self.entries.push((key, Sums::default()));
                    *sites.entry(key).or_insert(self.entries.len() as u32 - 1)
                }
            };
            let duration = periods
                .map(|periods| periods.get(row))
                .or(rows.times.duration(row));
            let amount = amounts.and_then(|amounts| amounts.get(row)).unwrap_or(0);
            let mut span = Span::lasting(start, duration.unwrap_or(0));
            if summed {
                let sums = &mut self.entries[site as usize].1;
                sums.count += counts.map_or(weight, |counts| counts.get(row) as f64);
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
                    span = Span::lasting(start, amount)
                }
                Detail::Aggregate(_) => continue,
                Detail::CpuSample => span = Span::lasting(start, weighted(span.ns(), weight)),
                _ => {}
            }
            let stream = streams.map_or(0, |streams| streams.get(row));
            let device = origin.device.map_or(0, Name::index) << 8;
            let run = (origin.process.0 as usize ^ device).wrapping_add(stream as usize) % RUNS;
            self.runs[run].push(Event {
                span,
                launched: launches
                    .and_then(|times| times.get(row))
                    .map_or(Event::UNKNOWN, |time| time.0),
                site,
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
