//! What a Parquet footer says about time: that of its own rows, and that of the files before it.
//!
//! A name does not tell a file's times, and a day of one host has thousands of files. So each footer
//! lists the times of the files that came before it in its sequence, and a reader opens one in 128.

use parquet::file::metadata::{KeyValue, ParquetMetaData, RowGroupMetaData};
use parquet::file::statistics::Statistics;

use super::selection::Span;
use crate::layout::FileId;
use crate::{SegmentId, Table, Timestamp};

/// How many earlier files a footer lists.
pub(super) const LISTED: usize = 128;
/// Its value is `START:END,START:END,...` for the file before, the one before that, and so on, in
/// whole seconds from the start of the date.
const EARLIER_KEY: &str = "gpufl.earlier_files";
const SECOND: i64 = 1_000_000_000;

/// No row begins before the first time, or ends after the second.
pub(super) type Bounds = (Timestamp, Timestamp);

pub(super) fn group_span(group: &RowGroupMetaData, table: Table) -> Option<Span> {
    let bounds = |name: &str| {
        let mut columns = group.columns().iter();
        let column = columns.find(|column| column.column_descr().name() == name);
        match column?.statistics()? {
            Statistics::Int64(values) => Some((*values.min_opt()?, *values.max_opt()?)),
            _ => None,
        }
    };
    let (first, last) = bounds(table.time_column()?)?;
    let longest = bounds("duration_ns").map_or(0, |(_, longest)| longest);
    Some(Span {
        first_start: Timestamp(first),
        last_start: Timestamp(last),
        end: Timestamp(last.saturating_add(longest)),
    })
}

/// The file before `id`, if it has the same date. A replica's file that starts in the middle of a
/// segment has none.
pub(crate) fn previous(id: FileId) -> Option<FileId> {
    let segment = SegmentId {
        sequence: id.segment.sequence.checked_sub(1)?,
        ..id.segment
    };
    matches!(id.first_row, None | Some(0)).then_some(FileId { segment, ..id })
}

pub(super) fn own_bounds(footer: &ParquetMetaData, table: Table) -> Option<Bounds> {
    let spans = footer.row_groups().iter();
    let spans: Vec<_> = spans
        .map(|it| group_span(it, table))
        .collect::<Option<_>>()?;
    let bounds = spans.into_iter().map(|span| (span.first_start, span.end));
    bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// The bounds of the file `id`, and then those that its `footer` lists.
pub(super) fn bounds(id: FileId, footer: &ParquetMetaData) -> Vec<(FileId, Bounds)> {
    let Some(own) = own_bounds(footer, id.segment.table) else {
        return Vec::new();
    };
    let midnight = id.segment.date.start().0;
    let time = |text: &str| {
        let ns = text.parse::<i64>().ok()?.saturating_mul(SECOND);
        Some(Timestamp(midnight.saturating_add(ns)))
    };
    let pairs = footer.file_metadata().key_value_metadata();
    let listed = pairs.and_then(|pairs| pairs.iter().find(|pair| pair.key == EARLIER_KEY));
    let listed = listed.and_then(|pair| pair.value.as_deref());
    let earlier = listed.unwrap_or_default().split(',').map_while(|entry| {
        let (start, end) = entry.split_once(':')?;
        Some((time(start)?, time(end)?))
    });
    std::iter::successors(Some(id), |&id| previous(id))
        .zip([own].into_iter().chain(earlier))
        .collect()
}

/// What the file after `id` lists, given the `footer` of `id`.
pub(super) fn list_for_next(id: FileId, footer: &ParquetMetaData) -> KeyValue {
    let midnight = id.segment.date.start().0;
    let seconds = |time: Timestamp| time.0.saturating_sub(midnight).div_euclid(SECOND);
    let entries = bounds(id, footer).into_iter().take(LISTED);
    let entries = entries.map(|(_, (start, end))| {
        let rounded_up = Timestamp(end.0.saturating_add(SECOND - 1));
        format!("{}:{}", seconds(start), seconds(rounded_up))
    });
    KeyValue::new(EARLIER_KEY.into(), Vec::from_iter(entries).join(","))
}
