//! Single events of any table, with the selection applied.

use std::borrow::Cow;

use gpufl_store::column::{Nullable, Values};
use gpufl_store::{GRAPH_REPLAY, ProcessId, RecordBatch, StackId, Table, transfer_operation};

use super::Source;
pub use super::columns::column;
use super::columns::{CachedColumn, Times};
pub use super::names::{Name, Origin};
use crate::Error;
pub use crate::math::intervals::Span;

/// A row that the selection lets through.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    /// Its index in its batch.
    pub index: usize,
    /// When its event ran.
    pub span: Span,
    /// Where its event came from.
    pub origin: Origin,
}

impl Source {
    /// Calls `visit` with each batch of `table` and its selected rows.
    pub fn stored_rows<E: From<Error>>(
        &self,
        table: Table,
        mut visit: impl FnMut(&RecordBatch, Vec<Row>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.each_batch(table, self.time_range, |batch| {
            visit(
                batch,
                Rows::new(self, table, batch).selected(self.time_range),
            )
        })
    }

    /// Like [`Self::stored_rows`], but no event shows both as a raw row and in an aggregate.
    /// Aggregates are given only for the time whose raw events are missing.
    pub fn effective_rows<E: From<Error>>(
        &self,
        table: Table,
        mut visit: impl FnMut(&RecordBatch, Vec<Row>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.read(
            table,
            &self.effective_parts(table, &[])?,
            |batch, time_range| visit(batch, Rows::new(self, table, batch).selected(time_range)),
        )
    }
}

/// A name, and whether the selection lets it pass.
type Filtered = (Option<Name>, bool);

/// A batch of any table that has a time column. A filter on a column that the table lacks lets its
/// rows pass: `--kernel` keeps every wait, for example.
pub(crate) struct Rows<'a> {
    pub times: Times<'a>,
    source: &'a Source,
    table: Table,
    len: usize,
    process: Option<Nullable<'a, Values<'a, ProcessId>>>,
    stack: Option<Values<'a, StackId>>,
    device: CachedColumn<'a, Filtered>,
    operation: CachedColumn<'a, Filtered>,
    range: CachedColumn<'a, Filtered>,
    recording: CachedColumn<'a, Option<Name>>,
    has_range: bool,
    last_process: Option<(ProcessId, bool)>,
}

impl<'a> Rows<'a> {
    /// The columns that this reads, of which a table has some.
    pub const COLUMNS: [&'static str; 11] = [
        "start",
        "time",
        "duration_ns",
        "process_id",
        "stack_id",
        "device_uuid",
        "range_path",
        "name",
        "kernel",
        "direction",
        "operation",
    ];

    pub fn new(source: &'a Source, table: Table, batch: &'a RecordBatch) -> Self {
        let operation = match table {
            Table::Kernels | Table::UntimedLaunches | Table::Collectives => "name",
            Table::Transfers => "direction",
            Table::PcSamples | Table::Stalls | Table::SassMetrics | Table::Counters => "kernel",
            _ => "operation",
        };
        Self {
            times: Times::new(table, batch),
            source,
            table,
            len: batch.num_rows(),
            process: column::<Option<ProcessId>>(batch, "process_id"),
            stack: column::<StackId>(batch, "stack_id"),
            device: CachedColumn::new(batch, "device_uuid"),
            operation: CachedColumn::new(batch, operation),
            range: CachedColumn::new(batch, "range_path"),
            recording: CachedColumn::new(batch, "recording_id"),
            has_range: batch.column_by_name("range_path").is_some(),
            last_process: None,
        }
    }

    /// The origin of `row`, and whether it passes every filter but those of time.
    #[inline(always)]
    pub fn origin(&mut self, row: usize) -> (Origin, bool) {
        let Self {
            source,
            table,
            has_range,
            ..
        } = *self;
        let (names, selection) = (&source.names, &source.selection);
        let process = self.process.and_then(|ids| ids.get(row));
        let process_passes = match (process, self.last_process) {
            (None, _) => true,
            (Some(id), Some((last, passes))) if id == last => passes,
            (Some(id), _) => self.last_process.insert((id, source.selects_process(id))).1,
        };
        let (device, device_passes) = self.device.get(row, |uuid| {
            (
                uuid.map(|uuid| names.intern(uuid)),
                uuid.is_none_or(|uuid| source.selects_device(uuid)),
            )
        });
        let (operation, operation_passes) = self.operation.get(row, |text| {
            let name = match table {
                Table::Transfers => text.map(transfer_operation),
                Table::GraphReplays => Some(GRAPH_REPLAY.into()),
                _ => text.map(Cow::Borrowed),
            };
            let applies = name.is_some() || table == Table::UntimedLaunches;
            let passes = !applies || selection.operation_matches(name.as_deref());
            (name.map(|name| names.intern_operation(&name)), passes)
        });
        let (range, range_passes) = self.range.get(row, |path| {
            (
                path.map(|path| names.intern_range(path)),
                !has_range || selection.range_matches(path),
            )
        });
        let stack = self.stack.map(|ids| ids.get(row));
        let process = process.unwrap_or(ProcessId(0));
        let passes = process_passes && device_passes && operation_passes && range_passes;
        (
            Origin {
                process,
                stack,
                device,
                operation,
                range,
            },
            passes,
        )
    }

    /// Whether `row` is a duplicate of an event that counts in another recording of its process.
    #[inline]
    pub fn is_duplicate(&mut self, row: usize) -> bool {
        let Source {
            overlaps, names, ..
        } = self.source;
        if overlaps.is_empty() {
            return false;
        }
        let recording = self.recording.get(row, |id| id.map(|id| names.intern(id)));
        let process = self.process.and_then(|ids| ids.get(row));
        let span = match self.table {
            Table::Aggregates => self.times.span(row),
            _ => Span::lasting(self.times.start(row), 0),
        };
        process
            .zip(recording)
            .is_some_and(|(process, recording)| overlaps.is_duplicate(process, recording, span))
    }

    /// Whether `row` begins in `time_range`, passes the filters and is not a duplicate.
    pub fn selects(&mut self, row: usize, time_range: Span) -> bool {
        time_range.contains(self.times.start(row)) && self.origin(row).1 && !self.is_duplicate(row)
    }

    fn selected(mut self, time_range: Span) -> Vec<Row> {
        let mut rows = Vec::new();
        for index in 0..self.len {
            if self.selects(index, time_range) {
                let (span, origin) = (self.times.span(index), self.origin(index).0);
                rows.push(Row {
                    index,
                    span,
                    origin,
                });
            }
        }
        rows
    }
}
