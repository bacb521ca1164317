//! Sums the files that a ranking needs into rows of `rollups`, by five minutes and source line.

use foldhash::HashMap;
use gpufl_store::coverage_state::{SAMPLED, TRACED, WINDOW};
use gpufl_store::{AggregateColumns, CoverageColumns, DeviceMetricColumns, LossColumns, Part};
use gpufl_store::{ProcessId, ProcessMetricColumns, ProfileType, RecordBatch, Rollup, RollupFile};
use gpufl_store::{StackId, Table, Timestamp};

use crate::Error;
use crate::losses::{LOOKAHEAD_NS, hides_gpu_work};
use crate::math::intervals::Span;
use crate::source::columns::{CachedColumn, column};
use crate::source::{INTERVAL_NS, Name, Names};

pub const BUCKET_NS: i64 = 300_000_000_000;
/// No row lasts beyond the day after its own.
const LONGEST_ROW_NS: u64 = 2 * 86_400_000_000_000;

/// The tables that are summed, with the columns that are read.
#[rustfmt::skip]
pub const SOURCES: [(Table, &[&str]); 5] = [
    (Table::Aggregates, &[
        "start", "profile_type", "value", "estimated", "process_id", "stack_id", "device_uuid",
        "overlap_ns", "source_function", "source_file", "source_line",
    ]),
    (Table::Coverage, &["start", "duration_ns", "state", "process_id", "host"]),
    (Table::Losses, &["time", "reason", "count", "detail", "process_id"]),
    (Table::DeviceMetrics, &["time", "other_processes", "device_uuid"]),
    (Table::ProcessMetrics, &["time", "process_id", "device_uuid", "host"]),
];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Nowhere,
    Line(Name, Option<Name>, Option<u32>),
    /// Its aggregates do not name its line.
    Stack(StackId),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    bucket: i64,
    measure: Name,
    process: Option<ProcessId>,
    gpu: Option<Name>,
    place: Place,
}

#[derive(Default)]
struct Sum {
    time: Span,
    value: u64,
    estimated: bool,
    stack: Option<StackId>,
}

#[derive(Default)]
struct Sums {
    names: Names,
    time: Span,
    sums: HashMap<Key, Sum>,
}

/// Sums the rows of `parts` that lie in `time`. They have one recording and date.
pub fn of(parts: &[Part], time: Span) -> Result<RollupFile, Error> {
    let mut all = Sums {
        time,
        ..Sums::default()
    };
    let mut host = String::new();
    for part in parts {
        for batch in part.batches() {
            let batch = batch?;
            if let Some(hosts) = column::<&str>(&batch, "host").filter(|_| batch.num_rows() > 0) {
                host = hosts.get(0).into();
            }
            match part.segment().table {
                Table::Aggregates => all.add_aggregates(&batch),
                Table::Coverage => all.add_coverage(&batch),
                Table::Losses => all.add_losses(&batch),
                Table::DeviceMetrics => all.add_strangers(&batch),
                _ => all.add_listed(&batch),
            }
        }
    }
    let mut rows = Vec::from_iter(all.sums.iter().map(|(key, sum)| {
        let (function, file, line) = match key.place {
            Place::Line(function, file, line) => (Some(function), file, line),
            _ => (None, None, None),
        };
        let texts = [key.gpu, function, file].map(|name| Some(all.names.text(name?)));
        (key, all.names.text(key.measure), texts, line, sum)
    }));
    rows.sort_by(|a, b| (a.0.bucket, &a.1, a.0.process).cmp(&(b.0.bucket, &b.1, b.0.process)));
    let rows = rows.iter();
    let rows = rows.map(|(key, measure, [gpu, function, file], line, sum)| Rollup {
        start: Timestamp(sum.time.start),
        duration_ns: sum.time.ns(),
        measure,
        value: sum.value,
        estimated: sum.estimated,
        source_function: function.as_deref(),
        source_file: file.as_deref(),
        source_line: *line,
        process_id: key.process,
        stack_id: sum.stack,
        device_uuid: gpu.as_deref(),
    });
    Ok(RollupFile::new(parts, &host, rows))
}

impl Sums {
    /// The sum of something that has no stack, widened to hold `time`.
    fn at(
        &mut self,
        time: Span,
        measure: &str,
        process: Option<ProcessId>,
        gpu: Option<&str>,
    ) -> &mut Sum {
        let key = Key {
            bucket: time.start.div_euclid(BUCKET_NS),
            measure: self.names.intern(measure),
            process,
            gpu: gpu.map(|uuid| self.names.intern(uuid)),
            place: Place::Nowhere,
        };
        let sum = self.sums.entry(key).or_default();
        sum.time = sum.time.hull(time);
        sum
    }

    fn add_aggregates(&mut self, batch: &RecordBatch) {
        let (c, names) = (AggregateColumns::new(batch), &self.names);
        let mut types = CachedColumn::new(batch, "profile_type");
        let [mut gpus, mut functions, mut files] =
            ["device_uuid", "source_function", "source_file"]
                .map(|it| CachedColumn::new(batch, it));
        let intern = |text: Option<&str>| Some(names.intern(text?));
        let overlap = names.intern("overlap");
        for row in 0..batch.num_rows() {
            let kind = types.get(row, |name| ProfileType::from_name(name?).zip(intern(name)));
            let measure = match kind {
                Some((ProfileType::GpuTime | ProfileType::CpuTime | ProfileType::SyncWait, it)) => {
                    it
                }
                // A launch with no GPU is work that was not timed.
                Some((ProfileType::Launches, it)) if c.device_uuid.key(row).is_none() => it,
                _ => continue,
            };
            let (start, stack) = (c.start.get(row).0, c.stack_id.get(row));
            if !self.time.contains(start) {
                continue;
            }
            let line = |it| Place::Line(it, files.get(row, intern), c.source_line.get(row));
            let key = Key {
                bucket: start.div_euclid(BUCKET_NS),
                measure,
                process: Some(c.process_id.get(row)),
                gpu: gpus.get(row, intern),
                place: functions.get(row, intern).map_or(Place::Stack(stack), line),
            };
            let sum = self.sums.entry(key).or_default();
            sum.time = sum.time.hull(Span::lasting(start, INTERVAL_NS as u64));
            sum.value = sum.value.saturating_add(c.value.get(row));
            sum.estimated |= c.estimated.get(row);
            sum.stack = Some(stack);
            if let Some(ns @ 1..) = c.overlap_ns.get(row) {
                let (measure, place) = (overlap, Place::Nowhere);
                let sum = (self.sums.entry(Key {
                    measure,
                    place,
                    ..key
                }))
                .or_default();
                sum.time = sum.time.hull(Span::lasting(start, INTERVAL_NS as u64));
                sum.value = sum.value.saturating_add(ns);
            }
        }
    }

    fn add_coverage(&mut self, batch: &RecordBatch) {
        let c = CoverageColumns::new(batch);
        for row in 0..batch.num_rows() {
            let (start, process) = (c.start.get(row).0, Some(c.process_id.get(row)));
            let whole = Span::lasting(start, c.duration_ns.get(row).min(LONGEST_ROW_NS));
            let measure = match c.state.get(row) {
                "not_started" | "exited" => continue,
                WINDOW if !self.time.contains(start) => continue,
                WINDOW => {
                    let sum = self.at(whole, WINDOW, process, None);
                    sum.value += whole.ns();
                    continue;
                }
                state @ (TRACED | SAMPLED) => state,
                _ => "untraced",
            };
            let mut rest = whole.intersect(self.time);
            while !rest.is_empty() {
                let room = BUCKET_NS - rest.start.rem_euclid(BUCKET_NS);
                let piece = rest.intersect(Span::lasting(rest.start, room as u64));
                self.at(piece, measure, process, None).value += piece.ns();
                rest.start = piece.end;
            }
        }
    }

    /// A loss is counted some time after the work that it stands for.
    fn add_losses(&mut self, batch: &RecordBatch) {
        let c = LossColumns::new(batch);
        let wanted = Span::new(self.time.start, self.time.end.saturating_add(LOOKAHEAD_NS));
        for row in 0..batch.num_rows() {
            let (time, count) = (c.time.get(row).0, c.count.get(row));
            if (count > 0 && wanted.contains(time))
                && hides_gpu_work(c.reason.get(row), c.detail.get(row))
            {
                let sum = self.at(Span::lasting(time, 0), "lost", c.process_id.get(row), None);
                sum.value = sum.value.saturating_add(count);
            }
        }
    }

    fn add_strangers(&mut self, batch: &RecordBatch) {
        let c = DeviceMetricColumns::new(batch);
        for row in 0..batch.num_rows() {
            let (time, gpu) = (c.time.get(row).0, Some(c.device_uuid.get(row)));
            if let Some(others @ 1..) = c.other_processes.get(row)
                && self.time.contains(time)
            {
                let sum = self.at(Span::lasting(time, 0), "strangers", None, gpu);
                sum.value = sum.value.max(others.into());
            }
        }
    }

    fn add_listed(&mut self, batch: &RecordBatch) {
        let c = ProcessMetricColumns::new(batch);
        for row in 0..batch.num_rows() {
            let (time, process) = (c.time.get(row).0, Some(c.process_id.get(row)));
            if self.time.contains(time) {
                let gpu = Some(c.device_uuid.get(row));
                self.at(Span::lasting(time, 0), "listed", process, gpu)
                    .value += 1;
            }
        }
    }
}
