//! Writes a store.
//!
//! A row goes from a [`buffer`] through [`disk`] into an open [`segment`], which later [`roll`]s into
//! Parquet. On the way, [`aggregate`] sums it.

pub(crate) mod aggregate;
mod buffer;
mod disk;
mod measure;
mod recover;
mod replica;
mod roll;
mod segment;
mod stored;

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use self::aggregate::Aggregator;
use self::buffer::{Origin, RowBuffer};
use self::disk::{Disk, OPEN_DATES};
pub use self::replica::Replica;
use self::stored::Stored;
use crate::directory::Directory;
use crate::tables::declare::References;
use crate::*;

/// The `reason` of rows that the disk did not take. The loss's `detail` is their table.
pub const STORE_WRITE_FAILED: &str = "store_write_failed";

const RETENTION_PERIOD: Duration = Duration::from_secs(30);

/// How a [`Writer`] or a [`Replica`] keeps its files.
#[derive(Clone, Debug)]
pub struct WriterOptions {
    /// Refuse a directory that is not empty.
    pub create_new: bool,
    /// Who may read.
    pub access: Access,
    /// What to delete, of any writer's files. With `None`, nothing.
    pub retention: Option<Retention>,
    /// The size at which an open segment rolls. It is some twenty times that of its Parquet file.
    pub segment_bytes: u64,
    /// The age at which open segments roll.
    pub segment_age: Duration,
}

impl Default for WriterOptions {
    fn default() -> Self {
        Self {
            create_new: false,
            access: Access::default(),
            retention: None,
            segment_bytes: 128 << 20,
            segment_age: Duration::from_secs(600),
        }
    }
}

impl WriterOptions {
    /// An open segment cannot expire, so it must be small beside the limit.
    fn effective_segment_bytes(&self) -> u64 {
        let limit = self.retention.and_then(|retention| retention.raw.bytes);
        self.segment_bytes
            .min(limit.map_or(u64::MAX, |limit| limit / 8))
    }
}

/// Recovery and retention, which one process at a time does for the whole store.
struct Upkeep {
    retention: Option<Retention>,
    last: Option<Timestamp>,
}

impl Upkeep {
    fn run(&mut self, root: &Directory, now: Timestamp) -> Result<()> {
        let recent = |last: Timestamp| last <= now && now < last.after(RETENTION_PERIOD);
        if self.last.is_some_and(recent) {
            return Ok(());
        }
        let Some(_lock) = root.try_lock()? else {
            return Ok(());
        };
        self.last = Some(now);
        // Deleting comes first, since recovering needs room.
        let expired = self
            .retention
            .map_or(Ok(()), |retention| retention.apply(root, now));
        expired.and(recover::recover(root))
    }
}

/// Writes one recording. It starts no thread and reads no clock.
///
/// If it is dropped without [`Writer::finish`], what was flushed stays readable, and the next writer
/// on the store rolls it.
pub struct Writer {
    recording: Recording,
    origin: Origin,
    /// By table.
    buffers: Vec<Vec<RowBuffer>>,
    stored: Stored,
    aggregator: Aggregator,
    disk: Disk,
    upkeep: Option<Upkeep>,
}

impl Writer {
    /// Opens or makes the store at `directory`, and recovers what dead writers left in it.
    pub fn open(
        directory: impl AsRef<Path>,
        recording: Recording,
        options: WriterOptions,
    ) -> Result<Self> {
        let root = Directory::create_all(directory.as_ref(), options.access)?;
        if options.create_new {
            // Of two that find it empty, one fails to make this.
            match root
                .is_empty()?
                .then(|| root.create_child(Table::Recordings.name()))
            {
                Some(Ok(_)) => {}
                Some(Err(error)) if !error.is(ErrorKind::AlreadyExists) => return Err(error),
                _ => return Err(Error::Exists(root.path().into())),
            }
        }
        let now = recording.start;
        let limits = (options.effective_segment_bytes(), options.segment_age);
        let alone = options.create_new && options.retention.is_none();
        let mut writer = Self {
            origin: Origin {
                host: recording.host.clone(),
                recording_id: recording.id.to_string(),
            },
            buffers: Table::ALL.iter().map(|_| Vec::new()).collect(),
            stored: Stored::default(),
            aggregator: Aggregator::default(),
            disk: Disk::new(root, recording.id, now, limits),
            upkeep: (!alone).then_some(Upkeep {
                retention: options.retention,
                last: None,
            }),
            recording,
        };
        writer.refer(now.date(), References::default());
        match writer.flush(now) {
            // A full disk may pass. Any other failure is better met before the work starts.
            Err(error) if !alone && error.is(ErrorKind::StorageFull) => tracing::warn!("{error}"),
            flushed => flushed?,
        }
        Ok(writer)
    }

    /// The recording that it writes.
    pub fn recording(&self) -> &Recording {
        &self.recording
    }

    /// Adds a row, after any lookup of it that is new on its date.
    #[inline]
    pub fn push<R: Event>(&mut self, row: &R) {
        let date = row.time().date();
        self.refer(date, row.references());
        self.buffer(date, row);
    }

    /// Adds to a profile that cannot be derived from rows.
    pub fn aggregate(&mut self, part: &Contribution<'_>) {
        let (process, stack) = (Some(part.process), Some(part.stack));
        self.refer(
            part.time.date(),
            References {
                process,
                stack,
                device: part.device,
                peer: None,
            },
        );
        self.aggregator.contribute(part);
        self.bound_aggregator();
    }

    /// How many rows could not be written. It counts them before [`STORE_WRITE_FAILED`] can be stored.
    pub fn dropped_rows(&self) -> u64 {
        self.disk.dropped_in_all
    }

    /// Makes every row readable, and does a share of the rolling. Call it about once a second.
    ///
    /// After an error the writer goes on, in bounded memory. It counts the rows that it drops, and
    /// stores the counts as [`STORE_WRITE_FAILED`] once it can.
    pub fn flush(&mut self, now: Timestamp) -> Result<()> {
        let upkeep = self
            .upkeep
            .as_mut()
            .map_or(Ok(()), |upkeep| upkeep.run(&self.disk.root, now));
        self.disk.now = now;
        let due = self.disk.is_due();
        self.write_out(due);
        if due {
            self.disk.seal_all();
        }
        self.disk.roll_some();
        // Retention may take the lookups of dates before yesterday.
        if due {
            self.stored.forget(|date, _| date.next() < now.date());
        }
        self.disk.status().and(upkeep)
    }

    /// Writes everything, and rolls it into Parquet.
    pub fn finish(mut self, now: Timestamp) -> Result<()> {
        self.disk.now = now;
        self.write_out(true);
        self.disk.seal_all();
        self.disk.roll_all();
        self.disk.status()
    }

    fn write_out(&mut self, every_interval: bool) {
        let now = self.disk.now;
        self.disk.retry();
        for (table, count) in self.disk.take_dropped() {
            let detail = Some(table.name());
            self.push(&Loss {
                time: now,
                reason: STORE_WRITE_FAILED,
                count,
                detail,
                process: None,
            });
        }
        for &table in Table::ALL
            .iter()
            .filter(|&&table| table != Table::Aggregates)
        {
            self.spill_table(table);
        }
        self.emit_aggregates(|start| every_interval || aggregate::is_done(start, now));
    }

    #[inline]
    fn refer(&mut self, date: Date, references: References<'_>) {
        if self.stored.is_new(date, Table::Recordings, 0) {
            let recording = self.recording.clone();
            self.buffer(date, &RecordingRow::from(&recording));
        }
        if let Some(process) = references.process
            && self.stored.is_new(date, Table::Processes, process.id.0)
        {
            self.buffer(date, &ProcessRow::from(process));
        }
        if let Some(stack) = references.stack
            && self.stored.is_new(date, Table::Stacks, stack.id().0)
        {
            self.buffer(date, &StackRow::from(stack));
        }
        for device in [references.device, references.peer].into_iter().flatten() {
            if self.stored.is_new_device(date, device) {
                self.buffer(date, &DeviceRow::from(device));
            }
        }
    }

    #[inline]
    fn buffer<R: Row>(&mut self, date: Date, row: &R) {
        let table = R::TABLE as usize;
        let index = match self.buffers[table]
            .iter()
            .position(|buffer| buffer.date == date)
        {
            Some(index) => index,
            None => {
                if self.buffers[table].len() >= OPEN_DATES {
                    self.spill_table(R::TABLE);
                }
                self.buffers[table].push(RowBuffer::new(R::TABLE, date));
                self.buffers[table].len() - 1
            }
        };
        let buffer = &mut self.buffers[table][index];
        buffer.push(row);
        if buffer.is_full() {
            let mut full = self.buffers[table].swap_remove(index);
            self.spill(&mut full);
            self.buffers[table].push(full);
        }
    }

    fn spill_table(&mut self, table: Table) {
        for mut buffer in std::mem::take(&mut self.buffers[table as usize]) {
            self.spill(&mut buffer);
        }
    }

    fn spill(&mut self, buffer: &mut RowBuffer) {
        let Some(batch) = buffer.take(&self.origin) else {
            return;
        };
        let (table, is_lookup) = (buffer.table, |table: Table| table.tier() == Tier::Lookup);
        if !is_lookup(table) {
            for &lookup in Table::ALL.iter().filter(|&&table| is_lookup(table)) {
                self.spill_table(lookup);
            }
        }
        self.aggregator.absorb(table, &batch);
        if !self.disk.write(table, buffer.date, batch) && is_lookup(table) {
            self.stored.forget(|_, stored| stored == table);
        }
        self.bound_aggregator();
    }

    fn bound_aggregator(&mut self) {
        if self.aggregator.is_full() {
            self.emit_aggregates(|_| true);
        }
    }

    fn emit_aggregates(&mut self, done: impl Fn(Timestamp) -> bool) {
        for (key, sum) in self.aggregator.take(done) {
            self.buffer(key.start.date(), &key.row(sum));
        }
        self.spill_table(Table::Aggregates);
    }
}
