//! Writes a store.
//!
//! A row goes from a [`buffer`] through [`disk`] into an open [`segment`], which later [`roll`]s into
//! Parquet. On the way, [`aggregate`] sums it.

pub(crate) mod aggregate;
mod buffer;
pub(crate) mod coverage;
mod disk;
mod extrapolations;
mod lines;
mod lookup_folders;
mod lookups;
mod maintenance;
mod measure;
mod options;
mod recover;
mod replica;
mod retention;
mod roll;
mod rollups;
mod segment;

use std::io::ErrorKind;
use std::path::Path;

use self::aggregate::Aggregator;
use self::buffer::{Origin, RowBuffer};
use self::disk::{Disk, OPEN_DATES};
pub use self::lines::Line;
use self::lines::Lines;
use self::lookups::{Lookup, StoredLookups};
use self::maintenance::Maintenance;
pub use self::options::WriterOptions;
pub use self::replica::Replica;
pub use self::retention::{Limits, Retention};
pub use self::rollups::{RollupFile, Rollups};
use crate::directory::Directory;
use crate::tables::declare::References;
use crate::*;

/// The `reason` of rows that the disk did not take, or that were removed with an open segment. The
/// loss's `detail` is their table.
pub const STORE_WRITE_FAILED: &str = "store_write_failed";

/// Writes one recording. It starts no thread and reads no clock.
///
/// If it is dropped without [`Writer::finish`], what was flushed stays readable, and the next writer
/// on the store rolls it.
pub struct Writer {
    recording: Recording,
    origin: Origin,
    /// By table.
    buffers: Vec<Vec<RowBuffer>>,
    stored: StoredLookups,
    aggregator: Aggregator,
    lines: Lines,
    disk: Disk,
    maintenance: Option<Maintenance>,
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
            // If two writers both find it empty, only one can create this subdirectory.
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
        let is_sole_writer = options.create_new && options.retention.is_none();
        let mut writer = Self {
            origin: Origin {
                host: recording.host.clone(),
                recording_id: recording.id.to_string(),
            },
            buffers: Table::ALL.iter().map(|_| Vec::new()).collect(),
            stored: StoredLookups::default(),
            aggregator: Aggregator::default(),
            lines: Lines::new(options.line_of),
            disk: Disk::new(root, recording.id, now, limits),
            maintenance: (!is_sole_writer).then(|| Maintenance::new(options.retention, None)),
            recording,
        };
        writer.store_lookups(now.date(), References::default());
        match writer.flush(now) {
            // An agent can outlast a full disk. Report any other failure now, before recording
            // starts.
            Err(error) if !is_sole_writer && error.is_full() => tracing::warn!("{error}"),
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
        self.store_lookups(date, row.references());
        self.buffer(date, row);
    }

    /// Adds to a profile that cannot be derived from rows.
    pub fn aggregate(&mut self, part: &Contribution<'_>) {
        let (process, stack) = (Some(part.process), Some(part.stack));
        self.store_lookups(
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

    /// Has each process stored again at its next use, since the labels of some have changed.
    pub fn note_new_labels(&mut self) {
        self.stored.forget(|_, table| table == Table::Processes);
    }

    /// How many rows could not be written. It counts them before [`STORE_WRITE_FAILED`] can be stored.
    pub fn dropped_rows(&self) -> u64 {
        self.disk.total_dropped
    }

    /// Says whether rows are waiting for the writer. While they are, a few full segments wait to be
    /// rolled, since rolling a row costs about as much as writing it.
    pub fn set_behind(&mut self, behind: bool) {
        self.disk.behind = behind;
    }

    /// Makes every row readable, and does a share of the rolling. Call it about once a second.
    ///
    /// After an error the writer goes on, in bounded memory. It counts the rows that it drops, and
    /// stores the counts as [`STORE_WRITE_FAILED`] once it can.
    pub fn flush(&mut self, now: Timestamp) -> Result<()> {
        self.disk.now = now;
        let restored = self.restore();
        let maintenance = self.run_maintenance();
        let due = self.disk.is_due();
        self.write_out(due);
        if due {
            self.disk.turn_over();
        }
        self.disk.roll_some();
        // Retention may take the lookups of dates before yesterday.
        if due {
            self.stored.forget(|date, _| date.next() < now.date());
        }
        // Rows that wait for the disk may need any of the copies.
        if self.disk.status().is_ok() {
            self.stored.age(now);
        }
        restored.and(self.disk.status()).and(maintenance)
    }

    /// Writes everything, and rolls it into Parquet.
    pub fn finish(mut self, now: Timestamp) -> Result<()> {
        self.disk.now = now;
        let restored = self.restore();
        self.write_out(true);
        self.disk.seal_all();
        self.disk.roll_all();
        restored.and(self.disk.status())
    }

    /// Starts new files if the old ones were removed, with the lookups of the rows still in memory.
    fn restore(&mut self) -> Result<()> {
        if !self.disk.is_removed() {
            return Ok(());
        }
        self.disk.start_over()?;
        let root = self.disk.root.path().display();
        tracing::warn!("files were removed from {root}; starting new ones");
        for (date, copy) in self.stored.take_copies() {
            let mut references = References::default();
            match &copy {
                Lookup::Recording => {}
                Lookup::Process(process) => references.process = Some(process),
                Lookup::Stack(stack) => references.stack = Some(stack),
                Lookup::Device(device) => references.device = Some(device),
            }
            self.store_lookups(date, references);
        }
        self.store_lookups(self.disk.now.date(), References::default());
        Ok(())
    }

    fn run_maintenance(&mut self) -> Result<()> {
        let (Some(maintenance), disk) = (&mut self.maintenance, &mut self.disk) else {
            return Ok(());
        };
        let ran = maintenance.run(&disk.root, disk.now);
        disk.count_dropped(std::mem::take(&mut maintenance.lost));
        let is_full = disk.status().is_err_and(|error| error.is_full());
        if maintenance.make_room(&disk.root, is_full, disk.now)? {
            disk.shrink()?;
        }
        ran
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
        self.aggregator.forget_old(now);
        self.lines.forget_all_but(self.aggregator.stacks());
    }

    #[inline]
    fn store_lookups(&mut self, date: Date, references: References<'_>) {
        if self
            .stored
            .is_new((date, Table::Recordings, 0), || Lookup::Recording)
        {
            let recording = self.recording.clone();
            self.buffer(date, &RecordingRow::from(&recording));
        }
        if let Some(process) = references.process
            && self
                .stored
                .is_new((date, Table::Processes, process.id.0), || {
                    Lookup::Process(process.clone().into())
                })
        {
            self.buffer(date, &ProcessRow::from(process));
        }
        if let Some(stack) = references.stack {
            self.lines.add(stack);
        }
        if let Some(stack) = references.stack
            && self.stored.is_new((date, Table::Stacks, stack.id().0), || {
                Lookup::Stack(stack.clone())
            })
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
        if table.is_extrapolated() {
            self.spill_table(Table::Extrapolations);
        }
        // Each row of `extrapolations` makes as many sums as its window has, and dozens come at once.
        let rows = match table {
            Table::Extrapolations => 1,
            _ => batch.num_rows().max(1),
        };
        for row in (0..batch.num_rows()).step_by(rows) {
            if row > 0 {
                self.bound_aggregator();
            }
            self.aggregator.accumulate(table, &batch.slice(row, rows));
        }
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
        let no_stack = Stack::new([]);
        for (key, sum) in self.aggregator.take(done) {
            // The aggregator gives it to the sums that it had no room for.
            if key.stack == no_stack.id() {
                let references = References {
                    stack: Some(&no_stack),
                    ..References::default()
                };
                self.store_lookups(key.start.date(), references);
            }
            let line = self.lines.get(key.stack).cloned();
            self.buffer(key.start.date(), &key.row(sum, line.as_ref()));
        }
        self.spill_table(Table::Aggregates);
    }
}
