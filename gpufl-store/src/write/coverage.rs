//! Derives the coverage that a killed writer had yet to store.
//!
//! A row of `coverage` is stored some seconds after the events that it covers. So if a process has
//! GPU work after its last such row, it must have been traced until that work ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use arrow_array::RecordBatch;

use super::aggregate::interval_start;
use super::buffer::{Origin, RowBuffer};
use crate::column::Cell;
use crate::coverage_state::{SAMPLED, TRACED, WINDOW};
use crate::{AggregateColumns, Coverage, CoverageColumns, Date, Part, Process, ProcessId};
use crate::{RecordingId, Result, Store, Table, Timestamp};

/// The `detail` of the last coverage of a writer that was killed.
pub const CUT_SHORT: &str =
    "gpufl was killed at the end of this time, so the recording is cut short";
/// How far before a killed writer's last aggregate its unwritten rows are looked for.
const REPAIR_LOOKBACK: Duration = Duration::from_secs(120);

/// The tables whose open stream shows that its writer was killed before it had stored all its coverage.
pub(super) fn kill_marker_tables() -> impl Iterator<Item = Table> {
    Table::GPU_WORK.into_iter().chain([Table::Coverage])
}

impl Store {
    /// The rows of `coverage` that the next writer will add for those that were killed. A recording
    /// that no writer opens again gets them only from here.
    pub fn unstored_coverage(&self) -> Result<Vec<RecordBatch>> {
        let (mut batches, whole) = (Vec::new(), self.whole());
        for recording in self.killed()? {
            let since = whole.repair_start(recording)?;
            batches.extend(derive_coverage(&whole, recording, since)?.into_values());
        }
        Ok(batches)
    }

    /// The writers that were killed, and whose files nobody has finished.
    pub(super) fn killed(&self) -> Result<BTreeSet<RecordingId>> {
        let mut killed = BTreeSet::new();
        for table in kill_marker_tables() {
            let parts = self.scan(table).parts()?.into_iter();
            killed.extend(
                parts
                    .filter(Part::is_abandoned)
                    .map(|part| part.segment().recording),
            );
        }
        Ok(killed)
    }

    /// The files of one writer and table, in the order of their writing.
    pub(super) fn parts_of(
        &self,
        recording: RecordingId,
        table: Table,
        since: Timestamp,
    ) -> Result<Vec<Part>> {
        let mut parts = self.scan(table).since(since).parts()?;
        parts.retain(|part| part.segment().recording == recording);
        parts.sort_by_key(|part| part.segment().sequence);
        Ok(parts)
    }

    /// The time from which a killed writer may have left rows unwritten.
    pub(super) fn repair_start(&self, recording: RecordingId) -> Result<Timestamp> {
        let ever = Timestamp(i64::MIN);
        for part in self
            .parts_of(recording, Table::Aggregates, ever)?
            .iter()
            .rev()
        {
            let mut last = None;
            for batch in part.batches() {
                let batch = batch?;
                last = (batch.num_rows() > 0).then(|| AggregateColumns::new(&batch).start.get(0));
            }
            if let Some(start) = last {
                return Ok(interval_start(start.before(REPAIR_LOOKBACK)));
            }
        }
        Ok(ever)
    }
}

/// The latest row of `coverage` of one process.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Covered {
    end: Timestamp,
    is_cut_short: bool,
    state: String,
    pid: u32,
}

/// The GPU work of one process that no row of `coverage` covers.
struct Uncovered {
    start: Timestamp,
    end: Timestamp,
    is_sampled: bool,
}

/// The rows of `coverage` that are missing for the GPU work from `since` on. Once they are stored,
/// another call returns nothing.
pub(super) fn derive_coverage(
    store: &Store,
    recording: RecordingId,
    since: Timestamp,
) -> Result<BTreeMap<Date, RecordBatch>> {
    let mut host = String::new();
    let mut each_batch = |table, visit: &mut dyn FnMut(&RecordBatch)| -> Result<()> {
        for batch in store
            .parts_of(recording, table, since)?
            .iter()
            .flat_map(Part::batches)
        {
            let batch = batch?;
            if batch.num_rows() > 0 {
                host = <&str>::view(batch.column_by_name("host")).get(0).into();
            }
            visit(&batch);
        }
        Ok(())
    };
    let mut last_covered = BTreeMap::<ProcessId, Covered>::new();
    each_batch(Table::Coverage, &mut |batch| {
        let c = CoverageColumns::new(batch);
        for row in (0..batch.num_rows()).filter(|&row| c.state.get(row) != WINDOW) {
            let covered = Covered {
                end: end(c.start.get(row), c.duration_ns.get(row)),
                is_cut_short: c.detail.get(row) == Some(CUT_SHORT),
                state: c.state.get(row).into(),
                pid: c.pid.get(row),
            };
            let last = last_covered.entry(c.process_id.get(row));
            let last = last.or_insert_with(|| covered.clone());
            if covered > *last {
                *last = covered;
            }
        }
    })?;

    let mut uncovered = BTreeMap::<(ProcessId, u32), Uncovered>::new();
    for table in Table::GPU_WORK {
        each_batch(table, &mut |batch| {
            let column = |name| batch.column_by_name(name);
            let starts = Timestamp::view(column("start"));
            let durations = <Option<u64>>::view(column("duration_ns"));
            let weights = f64::view(column("weight"));
            let (ids, pids) = (
                ProcessId::view(column("process_id")),
                u32::view(column("pid")),
            );
            for row in 0..batch.num_rows() {
                let (id, start) = (ids.get(row), starts.get(row));
                let covered_until = last_covered.get(&id).map_or(since, |last| last.end);
                let ends = durations
                    .get(row)
                    .map(|duration| end(start, duration.max(1)));
                let Some(ends) = ends.filter(|&ends| ends > covered_until) else {
                    continue;
                };
                let start = start.max(covered_until);
                let work = uncovered.entry((id, pids.get(row))).or_insert(Uncovered {
                    start,
                    end: start,
                    is_sampled: false,
                });
                work.start = work.start.min(start);
                work.end = work.end.max(ends);
                work.is_sampled |= weights.get(row) > 1.0;
            }
        })?;
    }

    let mut rows = Vec::from_iter(uncovered.into_iter().map(|((id, pid), work)| {
        let state = if work.is_sampled { SAMPLED } else { TRACED };
        let last = last_covered.get(&id).filter(|last| last.state == state);
        (
            id,
            pid,
            state,
            last.map_or(work.start, |last| last.end)..work.end,
        )
    }));
    // If no work is uncovered, add a row of one nanosecond, so that readers still learn that the
    // writer was killed.
    if rows.is_empty() && !last_covered.values().any(|last| last.is_cut_short) {
        let latest = last_covered.iter().max_by_key(|(_, last)| last.end);
        rows.extend(latest.map(|(&id, it)| (id, it.pid, &*it.state, it.end..end(it.end, 1))));
    }
    let mut buffers = BTreeMap::new();
    for (id, pid, state, span) in rows {
        let (start, date) = (span.start, span.start.date());
        let buffer = buffers.entry(date);
        let buffer = buffer.or_insert_with(|| RowBuffer::new(Table::Coverage, date));
        buffer.push(&Coverage {
            start,
            duration_ns: span.end.0.abs_diff(start.0),
            state,
            detail: Some(CUT_SHORT),
            process: &process_with(id, pid),
        });
    }
    let origin = Origin {
        host,
        recording_id: recording.to_string(),
    };
    let batches = buffers.into_iter();
    Ok(BTreeMap::from_iter(batches.filter_map(
        |(date, mut buffer)| Some((date, buffer.take(&origin)?)),
    )))
}

/// Of a process, rows store only these two.
pub(super) fn process_with(id: ProcessId, pid: u32) -> Process {
    Process {
        id,
        pid,
        name: String::new(),
        start: Timestamp(0),
        labels: Default::default(),
    }
}

pub(super) fn end(start: Timestamp, duration_ns: u64) -> Timestamp {
    Timestamp(start.0.saturating_add_unsigned(duration_ns))
}
