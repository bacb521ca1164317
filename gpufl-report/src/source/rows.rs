//! One view of the columns that event tables have in common, with the selection applied.

use std::borrow::Cow;

use gpufl_store::column::{Cell, Nullable, Texts, Values};
use gpufl_store::{
    GRAPH_REPLAY, ProcessId, RecordBatch, StackId, Table, Timestamp, transfer_operation,
};

use super::{Name, Source};
use crate::math::intervals::Span;

/// Where an event came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub process: ProcessId,
    pub stack: Option<StackId>,
    pub device: Option<Name>,
    pub operation: Option<Name>,
    pub range: Option<Name>,
}

/// The column `name`, if the batch has it.
pub fn column<'a, C: Cell<'a>>(batch: &'a RecordBatch, name: &str) -> Option<C::View> {
    batch.column_by_name(name).map(|array| C::view(Some(array)))
}

/// A text column, and what has been worked out about each of its distinct strings.
pub struct Memo<'a, T> {
    texts: Option<Nullable<'a, Texts<'a>>>,
    /// By key, and last for null.
    known: Vec<Option<T>>,
}

impl<'a, T: Copy> Memo<'a, T> {
    pub fn new(batch: &'a RecordBatch, name: &str) -> Self {
        let texts = column::<Option<&str>>(batch, name);
        Self {
            texts,
            known: vec![None; texts.map_or(0, |texts| texts.key_count()) + 1],
        }
    }

    /// What `work` makes of the string in `row`. A column that the batch lacks is null.
    #[inline]
    pub fn get(&mut self, row: usize, work: impl FnOnce(Option<&'a str>) -> T) -> T {
        let key = self.texts.and_then(|texts| texts.key(row));
        let slot = key.unwrap_or(self.known.len() - 1);
        let texts = self.texts;
        *self.known[slot]
            .get_or_insert_with(|| work(texts.zip(key).map(|(all, key)| all.text(key))))
    }
}

/// The times of a batch's rows.
#[derive(Clone, Copy)]
pub struct Times<'a> {
    start: Values<'a, Timestamp>,
    duration: Option<Nullable<'a, Values<'a, u64>>>,
}

impl<'a> Times<'a> {
    pub fn new(table: Table, batch: &'a RecordBatch) -> Self {
        let start = table
            .time_column()
            .and_then(|name| batch.column_by_name(name));
        Self {
            start: Timestamp::view(start),
            duration: column::<Option<u64>>(batch, "duration_ns"),
        }
    }

    #[inline]
    pub fn start(&self, row: usize) -> i64 {
        self.start.get(row).0
    }

    #[inline]
    pub fn duration(&self, row: usize) -> Option<u64> {
        self.duration?.get(row)
    }

    #[inline]
    pub fn span(&self, row: usize) -> Span {
        Span::lasting(self.start(row), self.duration(row).unwrap_or(0))
    }
}

/// A name, and whether the selection lets it pass.
type Verdict = (Option<Name>, bool);

/// A batch of any table that has a time column. A filter on something that a table does not have,
/// as waits have no kernel, lets its rows pass.
pub struct Rows<'a> {
    pub times: Times<'a>,
    source: &'a Source,
    table: Table,
    process: Option<Nullable<'a, Values<'a, ProcessId>>>,
    stack: Option<Values<'a, StackId>>,
    device: Memo<'a, Verdict>,
    operation: Memo<'a, Verdict>,
    range: Memo<'a, Verdict>,
    recording: Memo<'a, Option<Name>>,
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
            Table::Kernels | Table::UntimedLaunches => "name",
            Table::Transfers => "direction",
            Table::PcSamples | Table::Stalls | Table::SassMetrics | Table::Counters => "kernel",
            _ => "operation",
        };
        Self {
            times: Times::new(table, batch),
            source,
            table,
            process: column::<Option<ProcessId>>(batch, "process_id"),
            stack: column::<StackId>(batch, "stack_id"),
            device: Memo::new(batch, "device_uuid"),
            operation: Memo::new(batch, operation),
            range: Memo::new(batch, "range_path"),
            recording: Memo::new(batch, "recording_id"),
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
            (name.map(|name| names.intern(&name)), passes)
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

    /// Whether another recording of the same process answers for `row`.
    #[inline]
    pub fn is_repeat(&mut self, row: usize) -> bool {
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
            .is_some_and(|(process, recording)| overlaps.repeats(process, recording, span))
    }

    /// Whether `row` begins in `window`, passes the filters and is no repeat.
    pub fn selects(&mut self, row: usize, window: Span) -> bool {
        window.contains(self.times.start(row)) && self.origin(row).1 && !self.is_repeat(row)
    }
}
