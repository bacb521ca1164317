//! Restores the coverage that a killed writer had yet to store.
//!
//! A stretch of coverage is stored some seconds after its events. A process whose GPU work goes on
//! past its last stretch was traced until that work ended.

use std::collections::BTreeMap;

use super::buffer::{Origin, RowBuffer};
use super::recover::parts;
use super::roll::Roller;
use super::segment::OpenSegment;
use crate::column::Cell;
use crate::directory::Directory;
use crate::{Coverage, CoverageColumns, Part, Process, ProcessId, RecordingId, Result};
use crate::{SegmentId, Table, Timestamp};

const TRACED: &str = "traced";
const SAMPLED: &str = "sampled";
/// Its rows lie within those of `sampled`.
const WINDOW: &str = "window";
const DETAIL: &str = "gpufl was killed at the end of this time, so the recording is cut short";

/// The GPU work of one process that no stretch covers.
struct Uncovered {
    start: Timestamp,
    end: Timestamp,
    is_thinned: bool,
}

/// Looks at the work from `since` on. It stores nothing the second time.
pub(super) fn repair_coverage(
    root: &Directory,
    recording: RecordingId,
    origin: &Origin,
    since: Timestamp,
) -> Result<()> {
    let parts = |table, since| parts(root, recording, table, since);
    let mut last_stretches = BTreeMap::<ProcessId, (Timestamp, String)>::new();
    for batch in parts(Table::Coverage, since)?
        .iter()
        .flat_map(Part::batches)
    {
        let batch = batch?;
        let c = CoverageColumns::new(&batch);
        for row in (0..batch.num_rows()).filter(|&row| c.state.get(row) != WINDOW) {
            let end = end(c.start.get(row), c.duration_ns.get(row));
            let stretch = (end, c.state.get(row).to_owned());
            let last = last_stretches.entry(c.process_id.get(row));
            let last = last.or_insert_with(|| stretch.clone());
            if stretch > *last {
                *last = stretch;
            }
        }
    }

    let mut uncovered = BTreeMap::<(ProcessId, u32), Uncovered>::new();
    for table in [Table::Kernels, Table::Transfers, Table::GraphReplays] {
        for batch in parts(table, since)?.iter().flat_map(Part::batches) {
            let batch = batch?;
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
                let covered_until = last_stretches.get(&id).map_or(since, |last| last.0);
                let Some(duration) = durations.get(row).filter(|_| start >= covered_until) else {
                    continue;
                };
                let work = uncovered.entry((id, pids.get(row))).or_insert(Uncovered {
                    start,
                    end: start,
                    is_thinned: false,
                });
                work.start = work.start.min(start);
                work.end = work.end.max(end(start, duration.max(1)));
                work.is_thinned |= weights.get(row) > 1.0;
            }
        }
    }

    let (table, mut buffers) = (Table::Coverage, BTreeMap::new());
    for ((id, pid), work) in uncovered {
        let state = if work.is_thinned { SAMPLED } else { TRACED };
        let start = match last_stretches.get(&id) {
            Some((end, last_state)) if last_state == state => *end,
            _ => work.start,
        };
        let buffer = buffers.entry(start.date());
        let buffer = buffer.or_insert_with(|| RowBuffer::new(table, start.date()));
        buffer.push(&Coverage {
            start,
            duration_ns: work.end.0.abs_diff(start.0),
            state,
            detail: Some(DETAIL),
            // Only the id and the pid are stored.
            process: &Process {
                id,
                pid,
                name: String::new(),
                start,
                labels: Default::default(),
            },
        });
    }
    let stored = parts(table, Timestamp(i64::MIN))?;
    let next = stored.last().map_or(0, |part| part.segment().sequence + 1);
    let mut roller = Roller::default();
    for ((date, mut buffer), sequence) in buffers.into_iter().zip(next..) {
        let id = SegmentId {
            table,
            date,
            recording,
            sequence,
        };
        let mut segment = OpenSegment::create(root, id.into(), date.start())?;
        buffer
            .take(origin)
            .map_or(Ok(()), |batch| segment.append(&batch))?;
        roller.push(segment.seal());
    }
    roller.work(usize::MAX)
}

fn end(start: Timestamp, duration_ns: u64) -> Timestamp {
    Timestamp(start.0.saturating_add_unsigned(duration_ns))
}
