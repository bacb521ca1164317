//! Finds the rows of a file that a short time needs, so that its other columns are decoded only there.
//!
//! A file holds up to ten minutes. Besides the rows that overlap the time, each process keeps its
//! last row before and its first row after, on each GPU. They tell a reader that the GPU was idle
//! for all of the time, and which launch ended the gap.

use std::ops::Range;

use arrow_array::RecordBatch;
use foldhash::HashMap;
use parquet::arrow::arrow_reader::RowSelection;

use super::footer::Bounds;
use crate::column::Cell;
use crate::{ProcessId, Timestamp};

/// The columns that this reads besides the table's time, where the table has them.
pub(super) const COLUMNS: [&str; 3] = ["duration_ns", "process_id", "device_uuid"];

/// The nearest rows outside the time: the end and number of one, and the start and number of the other.
#[derive(Default)]
struct Neighbours {
    before: Option<(Timestamp, usize)>,
    after: Option<(Timestamp, usize)>,
}

#[derive(Default)]
pub(super) struct Trimmer {
    rows: usize,
    /// From the first row that overlaps to the last.
    inside: Option<Range<usize>>,
    neighbours: HashMap<(Option<ProcessId>, Option<String>), Neighbours>,
}

impl Trimmer {
    /// Takes the next rows. The first column is their time.
    pub fn add(&mut self, batch: &RecordBatch, (since, until): Bounds) {
        let starts = Timestamp::view(Some(batch.column(0)));
        let [durations, processes, devices] = COLUMNS.map(|name| batch.column_by_name(name));
        let durations = durations.map(|it| <Option<u64>>::view(Some(it)));
        let processes = processes.map(|it| <Option<ProcessId>>::view(Some(it)));
        let devices = devices.map(|it| <Option<&str>>::view(Some(it)));
        let owner = |row| {
            let process = processes.and_then(|ids| ids.get(row));
            (process, devices.and_then(|uuids| uuids.key(row)))
        };
        let mut row = 0;
        while row < batch.num_rows() {
            let (process, key) = owner(row);
            let device = devices.and_then(|uuids| uuids.get(row)).map(String::from);
            let near = self.neighbours.entry((process, device)).or_default();
            while row < batch.num_rows() && owner(row) == (process, key) {
                let (start, number) = (starts.get(row), self.rows + row);
                let duration = durations.and_then(|it| it.get(row)).unwrap_or(0);
                let end = Timestamp(start.0.saturating_add_unsigned(duration));
                if end < since {
                    near.before = near.before.max(Some((end, number)));
                } else if start <= until {
                    self.inside.get_or_insert(number..number).end = number + 1;
                } else if near.after.is_none_or(|(first, _)| start < first) {
                    near.after = Some((start, number));
                }
                row += 1;
            }
        }
        self.rows += batch.num_rows();
    }

    pub fn finish(self) -> RowSelection {
        let neighbours = self.neighbours.into_values();
        let rows = neighbours
            .flat_map(|near| [near.before, near.after])
            .flatten();
        let outside = |row: &usize| self.inside.as_ref().is_none_or(|it| !it.contains(row));
        let singles = rows.map(|(_, row)| row).filter(outside);
        let mut ranges = Vec::from_iter(singles.map(|row| row..row + 1).chain(self.inside.clone()));
        ranges.sort_by_key(|range| range.start);
        RowSelection::from_consecutive_ranges(ranges.into_iter(), self.rows)
    }
}
