//! When each GPU had a process that no recording followed, by NVML's readings.

use foldhash::{HashMap, HashSet};
use gpufl_store::{DeviceMetricColumns, ProcessId, ProcessMetricColumns, RecordingId, Table};

use crate::Error;
use crate::coverage::{Coverage, MAX_LAG_NS};
use crate::math::intervals::{Span, Spans};
use crate::source::{Name, Source};

/// How long before and after its coverage NVML may list a process.
const MARGIN_NS: i64 = 1_000_000_000;

/// One recording's readings of one GPU.
#[derive(Default)]
struct Series {
    /// Each time, and how many processes it listed that the recording did not follow.
    readings: Vec<(i64, usize)>,
    is_live: bool,
}

pub struct Strangers(HashMap<(RecordingId, Name), Series>);

impl Strangers {
    pub fn read(source: &Source) -> Result<Self, Error> {
        let mut all = HashMap::<_, Series>::default();
        let columns = ["time", "other_processes", "device_uuid"];
        for part in source.parts(Table::DeviceMetrics, source.time_range, &columns)? {
            for batch in part.batches() {
                let batch = batch?;
                let columns = DeviceMetricColumns::new(&batch);
                for row in 0..batch.num_rows() {
                    let (time, others) =
                        (columns.time.get(row).0, columns.other_processes.get(row));
                    if let Some(others) = others.filter(|_| source.time_range.contains(time)) {
                        let gpu = source.names.intern(columns.device_uuid.get(row));
                        let series = all.entry((part.segment().recording, gpu)).or_default();
                        series.readings.push((time, others as usize));
                        series.is_live |= !part.is_finished();
                    }
                }
            }
        }
        all.retain(|_, series| series.readings.iter().any(|(_, others)| *others > 0));
        Ok(Self(all))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A recording also counts as a stranger a process that another follows, and in a container its
    /// own, whose pids NVML may not know. So each recorded process that `uses` the GPU accounts for one.
    pub fn times(
        self,
        source: &Source,
        coverage: &Coverage,
        uses: impl Fn(&ProcessId, Name) -> bool,
    ) -> Result<Vec<(Name, Spans)>, Error> {
        let recognized = recognized(source)?;
        let times = |((recording, gpu), mut series): ((RecordingId, Name), Series)| {
            let users = coverage.processes.iter().filter(|(id, _)| uses(id, gpu));
            let (mut starts, mut ends): (Vec<_>, Vec<_>) = users
                .map(|(id, covered)| {
                    let Span { start, end } = covered.span;
                    let end = match (recognized.contains(&(recording, *id)), series.is_live) {
                        (true, _) => start,
                        (false, true) => end.saturating_add(MAX_LAG_NS),
                        (false, false) => end.saturating_add(MARGIN_NS),
                    };
                    (start.saturating_sub(MARGIN_NS), end)
                })
                .unzip();
            starts.sort_unstable();
            ends.sort_unstable();
            series.readings.sort_unstable();
            let accounted = |time| {
                let begun = starts.partition_point(|start| *start <= time);
                begun.saturating_sub(ends.partition_point(|end| *end < time))
            };
            // It may have come just after the reading before, and stayed until the next.
            let around = |index: usize| {
                let time_of = |index| series.readings.get(index).map(|it: &(i64, _)| it.0);
                let time = series.readings[index].0;
                let (before, after) = (time_of(index.wrapping_sub(1)), time_of(index + 1));
                let mirrored = |other: Option<i64>, otherwise| {
                    time.saturating_add(other.map_or(otherwise, |it| time.saturating_sub(it)))
                };
                Span::new(
                    before.unwrap_or(mirrored(after, -MAX_LAG_NS)),
                    after.unwrap_or(mirrored(before, MAX_LAG_NS).saturating_add(MARGIN_NS)),
                )
            };
            let readings = series.readings.iter().enumerate();
            let shared = readings.filter(|(_, (time, others))| *others > accounted(*time));
            (gpu, shared.map(|(index, _)| around(index)).collect())
        };
        Ok(self.0.into_iter().map(times).collect())
    }
}

/// The processes that each recording found in NVML's lists.
fn recognized(source: &Source) -> Result<HashSet<(RecordingId, ProcessId)>, Error> {
    let mut found = HashSet::default();
    for part in source.parts(Table::ProcessMetrics, source.time_range, &["process_id"])? {
        for batch in part.batches() {
            let batch = batch?;
            let ids = ProcessMetricColumns::new(&batch).process_id;
            found.extend((0..batch.num_rows()).map(|row| (part.segment().recording, ids.get(row))));
        }
    }
    Ok(found)
}
