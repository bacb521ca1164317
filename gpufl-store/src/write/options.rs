//! The settings that a writer and a replica share.

use std::time::Duration;

use super::lines::Line;
use crate::{Access, Frame, Retention};

/// How a [`crate::Writer`] or a [`crate::Replica`] keeps its files.
#[derive(Clone, Debug)]
pub struct WriterOptions {
    /// Refuse a directory that is not empty.
    pub create_new: bool,
    /// Who may read.
    pub access: Access,
    /// What to delete, of any writer's files. With `None`, nothing, not even on a full disk.
    pub retention: Option<Retention>,
    /// The size at which an open segment rolls. It is some twenty times that of its Parquet file.
    pub segment_bytes: u64,
    /// The age at which open segments roll.
    pub segment_age: Duration,
    /// Picks the source line of a stack, for a writer's aggregates.
    pub line_of: Option<fn(&[Frame]) -> Line>,
}

impl Default for WriterOptions {
    fn default() -> Self {
        Self {
            create_new: false,
            access: Access::default(),
            retention: None,
            segment_bytes: 128 << 20,
            segment_age: Duration::from_secs(600),
            line_of: None,
        }
    }
}

impl WriterOptions {
    /// Retention cannot delete an open segment, so a segment must be small compared with the size
    /// limit.
    pub(super) fn effective_segment_bytes(&self) -> u64 {
        let limit = self.retention.and_then(|retention| retention.raw.bytes);
        self.segment_bytes
            .min(limit.map_or(u64::MAX, |limit| limit / 8))
    }
}
