//! Reads stores, finished or live.

mod damage;
mod footer;
mod narrow;
mod parquet_file;
mod part;
mod remote;
mod root;
mod scan;
mod selection;
mod stream;
mod trim;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::RecordBatch;

pub use self::damage::Skipped;
use self::damage::SkippedFiles;
pub(crate) use self::footer::previous;
pub use self::parquet_file::Outline;
pub(crate) use self::parquet_file::ParquetFile;
pub use self::part::{Batches, Part};
pub use self::remote::Bucket;
use self::remote::Remote;
use self::root::Root;
pub use self::scan::Scan;
use self::scan::Subset;
pub(crate) use self::stream::StreamFile;
use crate::{Device, DeviceColumns, Process, ProcessColumns, ProcessId, Recording};
use crate::{RecordingColumns, RecordingId, Result, Stack, StackColumns, StackId};
use crate::{Table, Tier, Timestamp};

/// One or more directories and buckets, read as one.
///
/// Each scan sees the files as they are then. Lookups reach the disk before the rows that use them,
/// so on a live store, read the lookups last.
#[derive(Clone, Debug)]
pub struct Store {
    roots: Arc<[Arc<Root>]>,
    /// The only files that scans see, if it has been narrowed.
    subset: Option<Arc<Subset>>,
    skipped: SkippedFiles,
}

impl Store {
    /// Checks that each directory is a store.
    pub fn open(directories: &[impl AsRef<Path>]) -> Result<Self> {
        Self::unchecked(directories).reopen()
    }

    /// Opens without checking. A directory that does not exist yet reads as empty.
    pub fn unchecked(directories: &[impl AsRef<Path>]) -> Self {
        let root = |path: &Path| Arc::new(Root::new(path.into(), None));
        Self::of(directories.iter().map(|it| root(it.as_ref())))
    }

    /// Opens what was uploaded to `url`. The files that are read are copied into `cache`, unless it
    /// has them already.
    pub fn open_bucket(url: &str, bucket: Arc<dyn Bucket>, cache: PathBuf) -> Result<Self> {
        let remote = Remote::new(url.into(), bucket, cache);
        let root = Root::new(url.into(), Some(remote));
        root.check()?;
        Ok(Self::of([root.into()]))
    }

    /// Reads several stores as one.
    pub fn join(stores: &[Self]) -> Self {
        Self::of(stores.iter().flat_map(|store| store.roots.iter().cloned()))
    }

    /// Checks it again, and forgets what was listed, narrowed and skipped.
    pub fn reopen(&self) -> Result<Self> {
        let store = Self::of(self.roots.iter().map(|root| root.reopen().into()));
        store.roots.iter().try_for_each(|root| root.check())?;
        Ok(store)
    }

    fn of(all: impl IntoIterator<Item = Arc<Root>>) -> Self {
        let mut roots: Vec<Arc<Root>> = Vec::new();
        for root in all {
            if roots.iter().all(|known| known.path != root.path) {
                roots.push(root);
            }
        }
        Self {
            roots: roots.into(),
            subset: None,
            skipped: SkippedFiles::default(),
        }
    }

    /// Its directories and URLs.
    pub fn locations(&self) -> impl Iterator<Item = &Path> {
        self.roots.iter().map(|root| &*root.path)
    }

    /// A scan of all of `table`.
    pub fn scan(&self, table: Table) -> Scan {
        let (roots, subset) = (self.roots.clone(), self.subset.clone());
        Scan::new(roots, subset, self.skipped.clone(), table)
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
            latest = latest.max(root.raw_since()?);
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
                for (id, _) in self.scan(table).list(root)?.files {
                    let known = earliest.entry(id.segment.recording).or_insert(since);
                    *known = since.min(*known);
                }
                Ok(())
            };
            // A live writer stores its raw events before their aggregates, so these are listed first.
            note(Table::Aggregates, Timestamp(i64::MAX))?;
            let since = root.raw_since()?.unwrap_or(Timestamp(i64::MIN));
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
