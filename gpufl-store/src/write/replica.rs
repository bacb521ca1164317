//! A store that receives other writers' segments, and keeps each row once however often it comes.
//!
//! The files are the only state: each is named for its segment and the offset of its first row.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use arrow_array::RecordBatch;

use super::Upkeep;
use super::roll::Roller;
use super::segment::OpenSegment;
use crate::directory::Directory;
use crate::error::Context;
use crate::layout::{FileId, Listing};
use crate::read::{ParquetFile, StreamFile};
use crate::{Error, Result, SegmentId, Timestamp, WriterOptions, format};

/// Each holds two descriptors. Past this the oldest rolls early, which only makes files smaller.
const MAX_OPEN: usize = 4096;
const ROLL_ROWS_PER_TICK: usize = 256 * 1024;

/// The receiving end of a copy. Only one may have a directory at a time.
pub struct Replica {
    root: Directory,
    _lock: std::fs::File,
    open: HashMap<SegmentId, OpenSegment>,
    roller: Roller,
    upkeep: Upkeep,
    segment_age: Duration,
    max_open: usize,
}

impl Replica {
    /// Opens or makes the store at `directory`, and recovers it.
    pub fn open(
        directory: impl AsRef<Path>,
        options: WriterOptions,
        now: Timestamp,
    ) -> Result<Self> {
        let root = Directory::create_all(directory.as_ref(), options.access)?;
        let busy = || std::io::Error::other("another collector is writing there");
        let lock = root.child(crate::Table::Recordings.name())?.try_lock()?;
        let _lock = lock.ok_or_else(busy).doing("lock", root.path())?;
        let mut upkeep = Upkeep {
            retention: options.retention,
            last: None,
        };
        upkeep.run(&root, now)?;
        let descriptors =
            nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE);
        let max_open = descriptors.map_or(MAX_OPEN, |(soft, _)| MAX_OPEN.min(soft as usize / 8));
        let (open, roller, segment_age) = (HashMap::new(), Roller::default(), options.segment_age);
        Ok(Self {
            root,
            _lock,
            open,
            roller,
            upkeep,
            segment_age,
            max_open,
        })
    }

    /// Stores `batch` as the rows of `segment` from `offset` on, less those that are here already,
    /// and says how many were new. They are on the disk when it returns.
    pub fn append(
        &mut self,
        segment: SegmentId,
        offset: u64,
        batch: &RecordBatch,
        now: Timestamp,
    ) -> Result<u64> {
        let table = segment.table;
        let mismatch = |reason| Error::Mismatch { table, reason };
        let batch = format::conform(batch, &table.schema()).map_err(mismatch)?;
        let end = offset.checked_add(batch.num_rows() as u64);
        let end = end.ok_or_else(|| mismatch("its offset is out of range".into()))?;
        let held = self.held(segment)?;
        let first = offset.max(held);
        if first >= end {
            return Ok(0);
        }
        // Rows are missing where they expired here, and a file has no way to hold a gap.
        if first > held {
            self.seal(segment);
        }
        let mut open = match self.open.remove(&segment) {
            Some(open) => open,
            None => {
                self.make_room()?;
                OpenSegment::create(
                    &self.root,
                    FileId {
                        segment,
                        first_row: Some(first),
                    },
                    now,
                )?
            }
        };
        let new = batch.slice((first - offset) as usize, (end - first) as usize);
        if let Err(error) = open.append(&new).and_then(|()| open.sync()) {
            self.roller.push(open.seal());
            let _ = self.roller.work(usize::MAX);
            return Err(error);
        }
        self.open.insert(segment, open);
        self.roll(2 * new.num_rows());
        Ok(end - first)
    }

    /// Says that `segment` has no more rows, so that it can roll now.
    pub fn seal(&mut self, segment: SegmentId) {
        if let Some(open) = self.open.remove(&segment) {
            self.roller.push(open.seal());
        }
    }

    /// Rolls what is due, and applies retention. Call it about once a second.
    pub fn tick(&mut self, now: Timestamp) -> Result<()> {
        // Senders seal their segments. This is for those that have gone away.
        let stale = |open: &OpenSegment| open.opened.after(2 * self.segment_age) <= now;
        for (_, open) in self.open.extract_if(|_, open| stale(open)) {
            self.roller.push(open.seal());
        }
        self.upkeep
            .run(&self.root, now)
            .and(self.roller.work(ROLL_ROWS_PER_TICK))
    }

    /// Rolls everything into Parquet.
    pub fn finish(mut self) -> Result<()> {
        self.open
            .drain()
            .for_each(|(_, open)| self.roller.push(open.seal()));
        self.roller.work(usize::MAX)
    }

    fn roll(&mut self, rows: usize) {
        if let Err(error) = self.roller.work(rows) {
            tracing::debug!("{error}");
        }
    }

    fn make_room(&mut self) -> Result<()> {
        if self.open.len() >= self.max_open {
            let oldest = self.open.iter().min_by_key(|(_, open)| open.opened);
            oldest
                .map(|(&segment, _)| segment)
                .into_iter()
                .for_each(|segment| self.seal(segment));
        }
        if self.roller.len() >= self.max_open {
            self.roller.work(usize::MAX)
        } else {
            Ok(())
        }
    }

    /// The offset after the last row of `segment` that is here.
    fn held(&self, segment: SegmentId) -> Result<u64> {
        if let Some(open) = self.open.get(&segment) {
            return Ok(open.id().first_row.unwrap_or(0) + open.rows);
        }
        let SegmentId { table, date, .. } = segment;
        let files = Listing::of(self.root.path(), table, |listed| listed == date)?.files;
        let last = files.into_iter().rfind(|(id, _)| id.segment == segment);
        let Some((id, forms)) = last else {
            return Ok(0);
        };
        let directory = self.root.existing_partition(table, date)?;
        let name = if forms.parquet {
            id.parquet_name()
        } else {
            id.stream_name()
        };
        let (file, path) = (
            directory.open_file(&name, false)?,
            directory.path().join(name),
        );
        let mut end = id.first_row.unwrap_or(0);
        if forms.parquet {
            return Ok(end + ParquetFile::new(file, &path, table)?.rows());
        }
        let mut stream = StreamFile::new(file, &path, table);
        while let Some(batch) = stream.next_batch()? {
            end += batch.num_rows() as u64;
        }
        Ok(end)
    }
}
