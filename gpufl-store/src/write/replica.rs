//! A store that receives other writers' segments, and keeps each row once however often it comes.
//!
//! The files are the only state: each is named for its segment and the offset of its first row.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use arrow_array::RecordBatch;

use super::lookup_folders::LookupFolders;
use super::maintenance::Maintenance;
use super::roll::{Roller, can_roll};
use super::segment::OpenSegment;
use crate::directory::Directory;
use crate::error::Context;
use crate::layout::{FileId, Listing};
use crate::read::{ParquetFile, StreamFile};
use crate::{Error, Result, SegmentId, Table, Tier, Timestamp, WriterOptions, format};

/// Each holds two descriptors. Past this the oldest rolls early, which only makes files smaller.
const MAX_OPEN: usize = 4096;
const ROLL_ROWS_PER_TICK: usize = 256 * 1024;
/// How long lookups are kept that no row needs yet. A sender sends all of its lookups first.
const LOOKUP_WAIT: Duration = Duration::from_secs(7 * 86_400);

/// The receiving end of a copy. Only one may have a directory at a time.
pub struct Replica {
    root: Directory,
    /// The directory whose lock keeps other replicas out, and that lock.
    lock: (Directory, std::fs::File),
    lookups: LookupFolders,
    open: HashMap<SegmentId, OpenSegment>,
    roller: Roller,
    maintenance: Maintenance,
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
        let lock = lock(&root)?;
        let mut maintenance = Maintenance::new(options.retention, Some(LOOKUP_WAIT));
        match maintenance.run(&root, now) {
            Err(error) if error.is_full() => tracing::warn!("{error}"),
            ran => ran?,
        }
        let descriptors =
            nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE);
        let max_open = descriptors.map_or(MAX_OPEN, |(soft, _)| MAX_OPEN.min(soft as usize / 8));
        let (open, roller, segment_age) = (HashMap::new(), Roller::default(), options.segment_age);
        Ok(Self {
            lookups: LookupFolders::open(&root, now)?,
            root,
            lock,
            open,
            roller,
            maintenance,
            segment_age,
            max_open,
        })
    }

    /// A number that changes when stored lookups are removed. Later rows need them, so a sender that
    /// knew another number must send its lookups again, before anything else. `next` is the segment
    /// that is about to be added to.
    pub fn lookups_id(&mut self, next: SegmentId, now: Timestamp) -> Result<u64> {
        self.restore()?;
        if self.open.get(&next).is_some_and(OpenSegment::is_removed) {
            self.seal_removed(now)?;
        }
        if self.lookups.are_gone() {
            self.seal_removed(now)?;
            self.lookups = LookupFolders::open(&self.root, now)?;
        }
        Ok(self.lookups.id())
    }

    fn seal_removed(&mut self, now: Timestamp) -> Result<()> {
        let before = self.roller.len();
        for (segment, open) in self.open.extract_if(|_, open| open.is_removed()) {
            if segment.table.tier() == Tier::Lookup {
                self.lookups.note_removal(now);
            }
            self.roller.push(open.seal());
        }
        match self.roller.len() > before {
            true => self.roller.work(usize::MAX),
            false => Ok(()),
        }
    }

    /// Stores `batch` as the rows of `segment` from `offset` on, less those that are here already,
    /// and says how many were new. They are on the disk when it returns, with any columns that
    /// this version does not know.
    pub fn append(
        &mut self,
        segment: SegmentId,
        offset: u64,
        batch: &RecordBatch,
        now: Timestamp,
    ) -> Result<u64> {
        let table = segment.table;
        let mismatch = |reason| Error::Mismatch { table, reason };
        let schema = format::widened(table, batch.schema_ref());
        let batch = format::conform(batch, &schema).map_err(mismatch)?;
        if schema.fields().len() > table.columns().len() && !can_roll(&batch) {
            return Err(mismatch("Parquet cannot hold one of its columns".into()));
        }
        self.restore()?;
        // Rows that went into a removed file would be acknowledged, and lost.
        if self.open.get(&segment).is_some_and(OpenSegment::is_removed) {
            self.seal_removed(now)?;
        }
        let end = offset.checked_add(batch.num_rows() as u64);
        let end = end.ok_or_else(|| mismatch("its offset is out of range".into()))?;
        let held = self.held(segment)?;
        let first = offset.max(held);
        if first >= end {
            return Ok(0);
        }
        // Rows are missing where they expired here, and a file has no way to hold a gap, or to
        // change its columns.
        let differs = |open: &OpenSegment| open.fields != *schema.fields();
        if first > held || self.open.get(&segment).is_some_and(differs) {
            self.seal(segment);
        }
        let mut open = match self.open.remove(&segment) {
            Some(open) => open,
            None => {
                self.make_room()?;
                OpenSegment::with_fields(
                    &self.root,
                    FileId {
                        segment,
                        first_row: Some(first),
                    },
                    schema.fields().clone(),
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
        self.restore()?;
        self.seal_removed(now)?;
        // A sender seals its own segments. The age limit is for segments whose sender has gone
        // away.
        let stale = |open: &OpenSegment| open.opened.after(2 * self.segment_age) <= now;
        for (_, open) in self.open.extract_if(|_, open| stale(open)) {
            self.roller.push(open.seal());
        }
        let ran = self.maintenance.run(&self.root, now);
        let room = self.maintenance.make_room(&self.root, false, now);
        let rolled = self.roller.work(ROLL_ROWS_PER_TICK);
        for lost in [&mut self.maintenance.lost, &mut self.roller.lost] {
            for (table, rows) in std::mem::take(lost) {
                tracing::warn!("{rows} rows of {table} were lost with their open file");
            }
        }
        ran.and(room).and(rolled)
    }

    /// Makes the store again if it was emptied or removed.
    fn restore(&mut self) -> Result<()> {
        if self.lock.0.is_gone() {
            for (_, open) in self.open.drain() {
                self.roller.push(open.seal());
            }
            self.roll(usize::MAX);
            self.root.reopen()?;
            self.lock = lock(&self.root)?;
            let root = self.root.path().display();
            tracing::warn!("files were removed from {root}; starting new ones");
        }
        Ok(())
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
            directory.path().join(&name),
        );
        let mut end = id.first_row.unwrap_or(0);
        if forms.parquet {
            return Ok(end + ParquetFile::new(file, &path, table)?.rows());
        }
        let mut stream = StreamFile::new(file, &path, table);
        loop {
            match stream.next_batch() {
                Ok(Some(batch)) => end += batch.num_rows() as u64,
                // A loss of power left it with no rows. They were not acknowledged, so they are coming again.
                Err(error @ Error::Unreadable { .. }) if id.first_row == Some(end) => {
                    tracing::warn!("{error}. It has no whole row, and is deleted");
                    directory.remove(&name)?;
                    return self.held(segment);
                }
                last => return last.map(|_| end),
            }
        }
    }
}

fn lock(root: &Directory) -> Result<(Directory, std::fs::File)> {
    let busy = || std::io::Error::other("another collector is writing there");
    let directory = root.child(Table::Recordings.name())?;
    let lock = directory.try_lock()?.ok_or_else(busy);
    Ok((directory, lock.doing("lock", root.path())?))
}
