//! Reads stores, finished or live.

mod damage;
mod parquet_file;
mod part;
mod scan;
mod selection;
mod stream;

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;

pub use self::damage::Skipped;
use self::damage::SkippedFiles;
pub(crate) use self::parquet_file::ParquetFile;
pub use self::part::{Batches, Part};
pub use self::scan::Scan;
pub(crate) use self::stream::StreamFile;
use crate::error::Context;
use crate::layout::Listing;
use crate::{Device, DeviceColumns, Error, Process, ProcessColumns, ProcessId, Recording};
use crate::{RecordingColumns, RecordingId, Result, Stack, StackColumns, StackId};
use crate::{Table, Tier, Timestamp, raw_since};

/// One or more directories, read as one.
///
/// Each scan sees the files as they are then. Lookups reach the disk before the rows that use them,
/// so on a live store, read the lookups last.
#[derive(Clone, Debug)]
pub struct Store {
    roots: Arc<[Arc<Path>]>,
    skipped: SkippedFiles,
}

impl Store {
    /// Checks that each directory is a store.
    pub fn open(directories: &[impl AsRef<Path>]) -> Result<Self> {
        for directory in directories {
            check(directory.as_ref())?;
        }
        Ok(Self::unchecked(directories))
    }

    /// Opens without checking. A directory that does not exist yet reads as empty.
    pub fn unchecked(directories: &[impl AsRef<Path>]) -> Self {
        let mut roots: Vec<Arc<Path>> = Vec::new();
        for directory in directories {
            if !roots.iter().any(|root| **root == *directory.as_ref()) {
                roots.push(directory.as_ref().into());
            }
        }
        Self {
            roots: roots.into(),
            skipped: SkippedFiles::default(),
        }
    }

    /// A scan of all of `table`.
    pub fn scan(&self, table: Table) -> Scan {
        Scan::new(self.roots.clone(), self.skipped.clone(), table)
    }

    /// The damaged and foreign files that scans have met so far.
    pub fn skipped(&self) -> Vec<Skipped> {
        self.skipped.list()
    }

    /// The time from which no raw event has expired, if any has. It lies between two intervals of
    /// `aggregates`, so those before it and the raw events from it on cover everything once.
    pub fn raw_since(&self) -> Result<Option<Timestamp>> {
        let mut latest = None;
        for root in self.roots.iter() {
            latest = latest.max(raw_since::read(root)?);
        }
        Ok(latest)
    }

    /// [`Self::raw_since`] for each recording. A recording that has only aggregates, as after an
    /// upload without raw events, gets the largest timestamp. If several directories hold a
    /// recording, the earliest time counts.
    pub fn raw_since_by_recording(&self) -> Result<HashMap<RecordingId, Timestamp>> {
        let mut earliest = HashMap::<_, Timestamp>::new();
        for root in self.roots.iter() {
            let mut note = |table, since: Timestamp| -> Result<()> {
                for (id, _) in Listing::of(root, table, |_| true)?.files {
                    let known = earliest.entry(id.segment.recording).or_insert(since);
                    *known = since.min(*known);
                }
                Ok(())
            };
            // A live writer stores its raw events before their aggregates, so these are listed first.
            note(Table::Aggregates, Timestamp(i64::MAX))?;
            let since = raw_since::read(root)?.unwrap_or(Timestamp(i64::MIN));
            for &table in Table::ALL.iter().filter(|table| table.tier() == Tier::Raw) {
                note(table, since)?;
            }
        }
        Ok(earliest)
    }

    fn collect<T>(&self, table: Table, mut add: impl FnMut(&mut T, &RecordBatch)) -> Result<T>
    where
        T: Default,
    {
        let mut found = T::default();
        for batch in self.scan(table).batches()? {
            add(&mut found, &batch?);
        }
        Ok(found)
    }

    /// Every stack.
    pub fn stacks(&self) -> Result<HashMap<StackId, Stack>> {
        self.collect(Table::Stacks, |found: &mut HashMap<_, _>, batch| {
            let columns = StackColumns::new(batch);
            for row in 0..batch.num_rows() {
                found
                    .entry(columns.stack_id.get(row))
                    .or_insert_with(|| columns.get(row));
            }
        })
    }

    /// Every process as it was last stored, with its host's name.
    pub fn processes(&self) -> Result<HashMap<ProcessId, (Process, String)>> {
        self.collect(Table::Processes, |found: &mut HashMap<_, _>, batch| {
            let columns = ProcessColumns::new(batch);
            for row in 0..batch.num_rows() {
                let process = columns.get(row);
                found.insert(process.id, (process, columns.host.get(row).to_owned()));
            }
        })
    }

    /// Every device by its UUID, from a row that has its limits where one does.
    pub fn devices(&self) -> Result<HashMap<String, Device>> {
        self.collect(
            Table::Devices,
            |found: &mut HashMap<String, Device>, batch| {
                let columns = DeviceColumns::new(batch);
                for device in (0..batch.num_rows()).map(|row| columns.get(row)) {
                    if device.sm_count.is_some() || !found.contains_key(&device.uuid) {
                        found.insert(device.uuid.clone(), device);
                    }
                }
            },
        )
    }

    /// Every recording, oldest first.
    pub fn recordings(&self) -> Result<Vec<Recording>> {
        let found = self.collect(Table::Recordings, |found: &mut BTreeMap<_, _>, batch| {
            let columns = RecordingColumns::new(batch);
            for recording in (0..batch.num_rows()).filter_map(|row| columns.get(row)) {
                found.insert((recording.start, recording.id), recording);
            }
        })?;
        Ok(found.into_values().collect())
    }
}

fn check(directory: &Path) -> Result<()> {
    match std::fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::NotFound(directory.into())),
        Err(error) if error.kind() != ErrorKind::NotADirectory => {
            Err(error).doing("read", directory)
        }
        _ if Table::ALL
            .iter()
            .any(|table| directory.join(table.name()).is_dir()) =>
        {
            Ok(())
        }
        _ => Err(Error::NotAStore(directory.into())),
    }
}
