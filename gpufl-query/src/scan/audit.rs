//! Finds raw events that are missing or damaged, by counting them against the aggregates.

use foldhash::HashMap;
use gpufl_store::{AggregateColumns, ProfileType, RecordingId, Table};

use super::plan::{Plan, raw_tables};
use super::windows::Windows;
use crate::Error;
use crate::math::intervals::Span;
use crate::source::{INTERVAL_NS, Source};

/// An interval of the aggregates, counted from the epoch.
type Interval = i64;

/// More than a window stands for, unless its rows are damaged.
const MAX_INTERVALS: usize = 10_000;

/// The time that an interval covers.
pub fn span_of(interval: Interval) -> Span {
    Span::lasting(interval.saturating_mul(INTERVAL_NS), INTERVAL_NS as u64)
}

#[derive(Default)]
pub struct Audit {
    aggregated: HashMap<(RecordingId, ProfileType, Interval), u64>,
    raw: HashMap<(RecordingId, Table, Interval), f64>,
}

impl Audit {
    /// Reads the aggregates. Call it before reading windows or listing the raw files: a live writer stores those
    /// before their aggregates, so every event that is counted here is then in those files.
    pub fn new(source: &Source, plan: &Plan) -> Result<Self, Error> {
        let mut audit = Self::default();
        if !plan.tables.contains(&Table::Aggregates) {
            return Ok(audit);
        }
        // The aggregates of idle time and of stalls do not count rows.
        let counted = Vec::from_iter(ProfileType::ALL.iter().copied().filter(|kind| {
            !matches!(kind, ProfileType::GpuIdle | ProfileType::Stalls)
                && raw_tables(*kind)
                    .iter()
                    .all(|table| plan.tables.contains(table))
        }));
        let names = ["start", "profile_type", "count", "estimated"];
        for part in source.parts(Table::Aggregates, source.time_range, &names)? {
            let time_range = source.time_range.intersect(source.raw_time_range(&part));
            for batch in part.batches() {
                let batch = batch?;
                let columns = AggregateColumns::new(&batch);
                for row in 0..batch.num_rows() {
                    let start = columns.start.get(row).0;
                    let wanted = start < time_range.end
                        && start.saturating_add(INTERVAL_NS) > time_range.start;
                    let kind = ProfileType::from_name(columns.profile_type.get(row));
                    if let Some(kind) = kind.filter(|kind| wanted && counted.contains(kind)) {
                        // An estimated count may have been rounded up.
                        let rounding = columns.estimated.get(row).into();
                        let key = (
                            part.segment().recording,
                            kind,
                            start.div_euclid(INTERVAL_NS),
                        );
                        let sum = audit.aggregated.entry(key).or_default();
                        *sum = sum.saturating_add(columns.count.get(row).saturating_sub(rounding));
                    }
                }
            }
        }
        Ok(audit)
    }

    /// Takes the weighted counts of a file's rows, each with the time that it is spread over.
    pub fn add(&mut self, recording: RecordingId, table: Table, counts: &[(Span, f64)]) {
        for (time, count) in counts.iter().filter(|(time, _)| !time.is_empty()) {
            let [first, last] = [time.start, time.end - 1].map(|it| it.div_euclid(INTERVAL_NS));
            for interval in (first..=last).take(MAX_INTERVALS) {
                let share = time.intersect(span_of(interval)).ns() as f64 / time.ns() as f64;
                *self.raw.entry((recording, table, interval)).or_default() += count * share;
            }
        }
    }

    /// Tells `source` what is missing, and says whether any of that was new to it.
    pub fn conclude(self, source: &mut Source, windows: &Windows) -> bool {
        let end = |interval| span_of(interval).end;
        let expired = windows.expired_until();
        let mut changed = false;
        for (&(recording, kind, interval), &expected) in &self.aggregated {
            let tables = raw_tables(kind).into_iter();
            let found = tables.filter_map(|table| self.raw.get(&(recording, table, interval)));
            if found.sum::<f64>() + 0.5 < expected as f64 {
                source.use_aggregates(recording, end(interval));
                if expired
                    .get(&recording)
                    .is_none_or(|&it| it <= span_of(interval).start)
                {
                    source.damaged_until = source.damaged_until.max(Some(end(interval)));
                }
                changed = true;
            }
        }
        for segment in source.damaged_segments() {
            if Table::GPU_WORK.contains(&segment.table) {
                let aggregated = self
                    .aggregated
                    .keys()
                    .filter(|key| key.0 == segment.recording);
                let since = aggregated.map(|key| end(key.2)).max().unwrap_or(i64::MIN);
                let recording = source.names.intern(&segment.recording.to_string());
                source.unreliable_since.entry(recording).or_insert_with(|| {
                    changed = true;
                    since
                });
            }
        }
        changed
    }
}
