//! The columns and times that a scan wants.

use arrow_schema::SchemaRef;

use super::damage::SkippedFiles;
use crate::Timestamp;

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

    /// Whether all of those rows begin in its time.
    pub fn contains(&self, span: Span) -> bool {
        span.first_start >= self.since && span.last_start <= self.until
    }

    pub fn has_limits(&self) -> bool {
        self.since > Timestamp(i64::MIN) || self.until < Timestamp(i64::MAX)
    }
}
