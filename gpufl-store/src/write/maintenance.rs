//! Recovery and retention, which one process at a time does for the whole store.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::recover;
use super::retention::expire_raw;
use crate::directory::Directory;
use crate::layout::FileId;
use crate::{Error, Result, Retention, Table, Timestamp};

const PERIOD: Duration = Duration::from_secs(30);
/// A pass waits one more period for each so many files that it lists, since that holds up the writer.
const FILES_PER_PERIOD: usize = 20_000;
/// The space that is kept free, unless that is over half of the disk.
const RESERVE_BYTES: u64 = 32 << 20;
/// The room that a recovery on a full disk is first given.
const FIRST_ROOM_BYTES: u64 = 32 << 10;

pub(super) struct Maintenance {
    retention: Option<Retention>,
    /// How long lookups are kept that no row needs yet.
    lookup_wait: Option<Duration>,
    last: Option<Timestamp>,
    /// How many periods are left until the next whole pass.
    skips: usize,
    /// The same for the passes in between, which list only raw files.
    raw_skips: usize,
    given_up: BTreeSet<FileId>,
    /// The rows that dead writers left, and that were deleted to make room.
    pub lost: BTreeMap<Table, u64>,
}

impl Maintenance {
    pub fn new(retention: Option<Retention>, lookup_wait: Option<Duration>) -> Self {
        Self {
            retention,
            lookup_wait,
            last: None,
            skips: 0,
            raw_skips: 0,
            given_up: BTreeSet::new(),
            lost: BTreeMap::new(),
        }
    }

    pub fn run(&mut self, root: &Directory, now: Timestamp) -> Result<()> {
        let recent = |last: Timestamp| last <= now && now < last.after(PERIOD);
        if self.last.is_some_and(recent) {
            return Ok(());
        }
        let Some(_lock) = root.try_lock()? else {
            return Ok(());
        };
        self.last = Some(now);
        if let Some(fewer) = self.skips.checked_sub(1) {
            self.skips = fewer;
            self.raw_skips = match (self.raw_skips.checked_sub(1), self.retention) {
                (None, Some(it)) => it.apply_to_raw(root, now)? / FILES_PER_PERIOD,
                (fewer, _) => fewer.unwrap_or(0),
            };
            return Ok(());
        }
        let Some(retention) = self.retention else {
            return self.recover(root);
        };
        // Deleting comes first, since recovering needs room.
        let expired = retention.apply(root, now, self.lookup_wait.map(|it| now.before(it)));
        // It also needs the newest raw files, so room is made a little at a time.
        let mut bytes = FIRST_ROOM_BYTES;
        loop {
            let recovered = self.recover(root);
            if !(recovered.as_ref().is_err_and(Error::is_full)
                && (self.expire_before_recovery(root, bytes, now)? || self.discard_orphan(root)?))
            {
                return expired.and(recovered);
            }
            bytes = bytes.saturating_mul(2);
        }
    }

    /// As [`expire_raw`]. It counts the rows that recovery would have summed.
    fn expire_before_recovery(
        &mut self,
        root: &Directory,
        bytes: u64,
        now: Timestamp,
    ) -> Result<bool> {
        let unsummed = recover::unsummed(root).unwrap_or_default();
        let expired = expire_raw(root, bytes, now);
        for (part, rows) in unsummed {
            if !root.path().join(part.relative_path()).exists() {
                *self.lost.entry(part.segment().table).or_default() += rows;
            }
        }
        expired
    }

    fn recover(&mut self, root: &Directory) -> Result<()> {
        self.skips = recover::recover(root, &mut self.given_up)? / FILES_PER_PERIOD;
        Ok(())
    }

    fn discard_orphan(&mut self, root: &Directory) -> Result<bool> {
        let mut orphans = recover::raw_orphans(root)?;
        orphans.lost = std::mem::take(&mut self.lost);
        let discarded = orphans.discard_raw();
        self.lost = orphans.lost;
        discarded
    }

    /// Deletes the oldest finished raw files if the disk `is_full` or nearly so. It returns true
    /// if the disk is full and there are none left, so that only open segments can give room.
    pub fn make_room(&self, root: &Directory, is_full: bool, now: Timestamp) -> Result<bool> {
        if self.retention.is_none() {
            return Ok(false);
        }
        let wanted = match root.space() {
            // A quota does not show in the free space.
            Some(space) if !is_full => reserve(root).saturating_sub(space.free),
            None if !is_full => 0,
            _ => reserve(root),
        };
        if wanted == 0 {
            return Ok(false);
        }
        let Some(_lock) = root.try_lock()? else {
            return Ok(false);
        };
        Ok(!expire_raw(root, wanted, now)? && is_full)
    }
}

fn reserve(root: &Directory) -> u64 {
    root.space()
        .map_or(RESERVE_BYTES, |space| RESERVE_BYTES.min(space.total / 2))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{RecordingId, SegmentId};

    #[test]
    fn a_store_of_many_files_is_listed_less_often() {
        let _lock = crate::tests::fork_lock();
        let folder = tempfile::tempdir().unwrap();
        let root = Directory::create_all(folder.path(), crate::Access::default()).unwrap();
        let (table, start) = (Table::Coverage, Timestamp(0));
        let (date, recording) = (start.date(), RecordingId::new(start));
        let partition = root.partition(table, date).unwrap();
        let id = |sequence| {
            FileId::from(SegmentId {
                table,
                date,
                recording,
                sequence,
            })
        };
        let mut maintenance = Maintenance::new(None, None);
        let mut now = start;
        // A whole pass removes an empty stream.
        let mut is_next_pass_whole = || {
            let stream = partition.path().join(id(0).stream_name());
            std::fs::write(&stream, []).unwrap();
            now = now.after(PERIOD);
            maintenance.run(&root, now).unwrap();
            !stream.exists()
        };
        assert_eq!([(); 2].map(|()| is_next_pass_whole()), [true; 2]);
        for sequence in 1..=FILES_PER_PERIOD as u64 {
            std::fs::write(partition.path().join(id(sequence).parquet_name()), []).unwrap();
        }
        let passes = [(); 4].map(|()| is_next_pass_whole());
        assert_eq!(passes, [true, false, true, false]);
    }
}
