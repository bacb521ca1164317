//! The columns and times that a scan wants.

use arrow_schema::SchemaRef;

use super::damage::SkippedFiles;
use crate::{Date, Timestamp};

/// The times that some rows touch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub first_start: Timestamp,
    pub last_start: Timestamp,
    /// No row ends later.
    pub end: Timestamp,
}

/// What a scan reads from each file.
#[derive(Debug)]
pub(crate) struct Selection {
    pub schema: SchemaRef,
    pub since: Timestamp,
    pub until: Timestamp,
    pub skipped: SkippedFiles,
}

impl Selection {
    pub fn overlaps(&self, span: Span) -> bool {
        span.first_start <= self.until && span.end >= self.since
    }

    /// A row may last into the next day, and needs its own date's lookups.
    pub fn touches(&self, date: Date) -> bool {
        date <= self.until.date() && date.next() >= self.since.date()
    }
}
