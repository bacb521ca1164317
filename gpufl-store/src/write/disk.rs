//! One writer's files: which segments are open, when they roll, and what happens when a write fails.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use arrow_array::RecordBatch;

use super::coverage::kill_marker_tables;
use super::roll::Roller;
use super::segment::OpenSegment;
use crate::directory::Directory;
use crate::layout::FileId;
use crate::{Date, Error, RecordingId, Result, SegmentId, Table, Tier, Timestamp};

/// The most memory for summaries that wait for the disk. Lookups and losses get as much again.
const BACKLOG_BYTES: usize = 16 << 20;
/// The most open segments of one table. More than two are needed only for rows with wrong times.
pub(super) const OPEN_DATES: usize = 4;
/// The most streams that wait to be rolled, each with two descriptors. The queue fills only if
/// streams can be written and Parquet files cannot.
const MAX_UNROLLED: usize = 128;
/// How many streams may wait to be rolled while the writer is behind.
const MAX_DEFERRED: usize = 8;
/// The longest that [`Disk::turn_over`] delays a roll. A writer that follows a process stores `coverage` sooner.
const LONGEST_HOLD: Duration = Duration::from_secs(60);
/// How many rows each flush rolls, beyond keeping pace with the writes.
const ROLL_ROWS_PER_FLUSH: usize = 64 * 1024;
/// A segment rolls before it takes this part of the free space, since rolling needs room too.
const FREE_SPACE_PER_SEGMENT: u64 = 8;
const MIN_SEGMENT_BYTES: u64 = 64 << 10;

pub(super) struct Disk {
    pub root: Directory,
    pub now: Timestamp,
    /// See [`super::Writer::set_behind`].
    pub behind: bool,
    recording: RecordingId,
    segment_bytes: u64,
    /// `segment_bytes`, lowered to fit the space that was free at the last flush.
    fitting_bytes: u64,
    segment_age: Duration,
    /// The first file of each lookup table and date. Only these are checked for removal.
    first_lookups: BTreeMap<(Table, Date), FileId>,
    open: Vec<OpenSegment>,
    sequences: BTreeMap<Table, u64>,
    roller: Roller,
    /// See [`Self::turn_over`].
    held_until: Timestamp,
    backlog: VecDeque<(Table, Date, RecordBatch)>,
    backlog_bytes: usize,
    /// While this is set, no append is tried.
    append_failure: Option<Error>,
    /// While this is set, no roll is tried.
    roll_failure: Option<Error>,
    dropped: BTreeMap<Table, u64>,
    /// Every row that was ever dropped.
    pub total_dropped: u64,
}

impl Disk {
    pub fn new(
        root: Directory,
        recording: RecordingId,
        now: Timestamp,
        limits: (u64, Duration),
    ) -> Self {
        Self {
            root,
            now,
            behind: false,
            recording,
            segment_bytes: limits.0,
            fitting_bytes: limits.0,
            segment_age: limits.1,
            first_lookups: BTreeMap::new(),
            open: Vec::new(),
            sequences: BTreeMap::new(),
            roller: Roller::default(),
            held_until: now,
            backlog: VecDeque::new(),
            backlog_bytes: 0,
            append_failure: None,
            roll_failure: None,
            dropped: BTreeMap::new(),
            total_dropped: 0,
        }
    }

    /// Writes `batch`, or keeps it for later, or drops and counts it and returns false. Nothing
    /// overtakes the backlog, so no row reaches the disk before its lookups.
    pub fn write(&mut self, table: Table, date: Date, batch: RecordBatch) -> bool {
        if self.append(table, date, &batch) {
            return true;
        }
        let room = match (table.tier(), table) {
            (Tier::Raw, _) => 0,
            (Tier::Lookup, _) | (_, Table::Losses) => 2 * BACKLOG_BYTES,
            (Tier::Summary, _) => BACKLOG_BYTES,
        };
        let bytes = self.backlog_bytes + batch.get_array_memory_size();
        if bytes > room {
            self.count_dropped([(table, batch.num_rows() as u64)]);
            return false;
        }
        self.backlog_bytes = bytes;
        self.backlog.push_back((table, date, batch));
        true
    }

    pub fn count_dropped(&mut self, counts: impl IntoIterator<Item = (Table, u64)>) {
        for (table, rows) in counts {
            *self.dropped.entry(table).or_default() += rows;
            self.total_dropped += rows;
        }
    }

    /// Whether someone has removed the store, an open segment, or lookups that new rows may use.
    pub fn is_removed(&mut self) -> bool {
        // Retention may take the lookups of dates before yesterday.
        let today = self.now.date();
        self.first_lookups
            .retain(|&(_, date), _| date.next() >= today);
        // The stream goes only after the Parquet file has come, so it is looked for first.
        let is_gone = |id: &FileId| {
            let directory = id.directory(self.root.path());
            [id.stream_name(), id.parquet_name()]
                .iter()
                .all(|name| matches!(directory.join(name).try_exists(), Ok(false)))
        };
        self.root.is_gone()
            || self.open.iter().any(OpenSegment::is_removed)
            || self.first_lookups.values().any(is_gone)
    }

    /// Lets go of the old files, counts the rows of those that are gone, and makes the store again.
    pub fn start_over(&mut self) -> Result<()> {
        self.seal_all();
        self.roll_failure = None;
        self.roll_all();
        self.root.reopen()?;
        self.first_lookups.clear();
        Ok(())
    }

    /// Frees the space of open raw segments: by rolling them, or else by deleting one.
    pub fn shrink(&mut self) -> Result<()> {
        self.seal(|segment| segment.id().segment.table.tier() == Tier::Raw);
        self.roll_failure = None;
        self.roll_all();
        if self.roll_failure.as_ref().is_some_and(Error::is_full) {
            self.roller.discard_raw()?;
        }
        Ok(())
    }

    /// Gives a disk that failed another try.
    pub fn retry(&mut self) {
        (self.append_failure, self.roll_failure) = (None, None);
        let free = self.root.space().map_or(u64::MAX, |space| space.free);
        let fitting = (free / FREE_SPACE_PER_SEGMENT).max(MIN_SEGMENT_BYTES);
        self.fitting_bytes = self.segment_bytes.min(fitting);
        while let Some((table, date, batch)) = self.backlog.pop_front() {
            if !self.append(table, date, &batch) {
                return self.backlog.push_front((table, date, batch));
            }
            self.backlog_bytes -= batch.get_array_memory_size();
        }
    }

    /// The rows that were dropped since the last call, once the disk takes writes again.
    pub fn take_dropped(&mut self) -> BTreeMap<Table, u64> {
        let lost = std::mem::take(&mut self.roller.lost);
        self.count_dropped(lost);
        match self.append_failure {
            Some(_) => BTreeMap::new(),
            None => std::mem::take(&mut self.dropped),
        }
    }

    /// What has failed since [`Self::retry`].
    pub fn status(&self) -> Result<()> {
        match self.append_failure.as_ref().or(self.roll_failure.as_ref()) {
            None => Ok(()),
            Some(error) => Err(error.duplicate()),
        }
    }

    fn append(&mut self, table: Table, date: Date, batch: &RecordBatch) -> bool {
        if self.append_failure.is_none() {
            self.append_failure = self.try_append(table, date, batch).err();
        }
        self.append_failure.is_none()
    }

    fn try_append(&mut self, table: Table, date: Date, batch: &RecordBatch) -> Result<()> {
        let index = self.segment(table, date)?;
        let appended = self.open[index].append(batch);
        let segment = &self.open[index];
        if appended.is_ok() && table.tier() == Tier::Lookup {
            let first = self.first_lookups.entry((table, date));
            first.or_insert(segment.id());
        }
        if appended.is_err() && segment.rows == 0 {
            // Sinks take a gap in the sequence for expired data, so the number is used again.
            let stream = self.open.remove(index).seal();
            if stream.directory.remove(&stream.id.stream_name()).is_ok() {
                self.sequences.insert(table, stream.id.segment.sequence);
            } else {
                self.roller.push(stream);
            }
        } else if appended.is_err() || segment.bytes >= self.fitting_bytes {
            let id = segment.id();
            self.seal(|segment| segment.id() == id);
        }
        appended?;
        // Roll rows faster than they arrive, so that the queue drains.
        self.roll_unless_deferred(2 * batch.num_rows());
        Ok(())
    }

    fn segment(&mut self, table: Table, date: Date) -> Result<usize> {
        let key = |segment: &OpenSegment| (segment.id().segment.table, segment.id().segment.date);
        if let Some(index) = self
            .open
            .iter()
            .position(|segment| key(segment) == (table, date))
        {
            return Ok(index);
        }
        if self
            .open
            .iter()
            .filter(|segment| key(segment).0 == table)
            .count()
            >= OPEN_DATES
        {
            self.seal(|segment| key(segment).0 == table);
        }
        if self.roller.len() >= MAX_UNROLLED {
            self.roller.work(usize::MAX)?;
        }
        let sequence = self.sequences.entry(table).or_default();
        let id = SegmentId {
            table,
            date,
            recording: self.recording,
            sequence: *sequence,
        };
        self.open
            .push(OpenSegment::create(&self.root, id.into(), self.now)?);
        *sequence += 1;
        Ok(self.open.len() - 1)
    }

    /// Seals the segments that are `due`. The lookups are sealed with them and rolled first, so
    /// every row in a Parquet file finds its lookups in Parquet files.
    fn seal(&mut self, due: impl Fn(&OpenSegment) -> bool) {
        if !self.open.iter().any(&due) {
            return;
        }
        self.open.sort_by_key(OpenSegment::id);
        let is_lookup = |segment: &OpenSegment| segment.id().segment.table.tier() == Tier::Lookup;
        for segment in self
            .open
            .extract_if(.., |segment| is_lookup(segment) || due(segment))
        {
            self.roller.push(segment.seal());
        }
    }

    fn roll(&mut self, rows: usize) {
        if self.roll_failure.is_none() {
            self.roll_failure = self.roller.work(rows).err();
        }
    }

    fn roll_unless_deferred(&mut self, rows: usize) {
        let is_behind = self.behind && self.roller.len() < MAX_DEFERRED;
        let is_held = self.now < self.held_until && !self.has_kill_marker();
        if !(is_behind || is_held) || self.fitting_bytes != self.segment_bytes {
            self.roll(rows);
        }
    }

    /// Whether the oldest segment has reached its age limit, or the date has changed since it was
    /// opened. All then roll together, so the finished files of the tables cover the same time.
    pub fn is_due(&self) -> bool {
        self.open.iter().any(|segment| {
            let elapsed = self.now.0.abs_diff(segment.opened.0);
            Duration::from_nanos(elapsed) >= self.segment_age
                || segment.opened.date() != self.now.date()
        })
    }

    pub fn seal_all(&mut self) {
        self.seal(|_| true);
    }

    /// Seals all, for a writer that goes on. The sealed streams roll only once a new stream of the
    /// [`kill_marker_tables`] is open, so that a kill in between is still seen.
    pub fn turn_over(&mut self) {
        if self.has_kill_marker() {
            self.held_until = self.now.after(LONGEST_HOLD.min(self.segment_age));
        }
        self.seal_all();
    }

    fn has_kill_marker(&self) -> bool {
        kill_marker_tables().any(|table| self.open.iter().any(|it| it.id().segment.table == table))
    }

    pub fn roll_some(&mut self) {
        self.roll_unless_deferred(ROLL_ROWS_PER_FLUSH);
    }

    pub fn roll_all(&mut self) {
        self.roll(usize::MAX);
    }
}
