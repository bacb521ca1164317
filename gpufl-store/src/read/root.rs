//! One directory or bucket of a store: lists its files, opens them, and knows their times.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{File, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::fcntl::OFlag;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

use super::damage::catch_damage;
use super::footer::{self, Bounds};
use super::remote::Remote;
use crate::directory::require_regular_file;
use crate::error::Context;
use crate::layout::{self, FileId, Listing};
use crate::{Date, Error, Result, Table, Timestamp, raw_since};

/// How many requests to a bucket are in flight.
const REQUESTS: usize = 32;
/// How much of a remote file is asked for, to get its footer.
const TAIL_BYTES: u64 = 32 << 10;

#[derive(Debug)]
pub(super) struct Root {
    /// As the user gave it: a directory or a URL.
    pub path: PathBuf,
    remote: Option<Remote>,
    /// Of finished files. `None` for one whose footer does not tell.
    bounds: Mutex<HashMap<FileId, Option<Bounds>>>,
}

impl Root {
    pub fn new(path: PathBuf, remote: Option<Remote>) -> Self {
        Self {
            path,
            remote,
            bounds: Mutex::default(),
        }
    }

    /// The same, with nothing remembered.
    pub fn reopen(&self) -> Self {
        Self::new(self.path.clone(), self.remote.as_ref().map(Remote::reopen))
    }

    /// Fails unless it is a store.
    pub fn check(&self) -> Result<()> {
        let (path, mut tables) = (&self.path, Table::ALL.iter().map(|table| table.name()));
        if self.remote.is_some() {
            let names = self.names(Path::new(""))?;
            return match tables.any(|table| names.contains(&table.into())) {
                true => Ok(()),
                false => Err(Error::NotUploaded(path.clone())),
            };
        }
        match std::fs::read_dir(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::NotFound(path.into())),
            Err(error) if error.kind() != ErrorKind::NotADirectory => {
                Err(error).doing("read", path)
            }
            _ if tables.any(|table| path.join(table).is_dir()) => Ok(()),
            _ => Err(Error::NotAStore(path.into())),
        }
    }

    /// Retention's note, which is not uploaded.
    pub fn raw_since(&self) -> Result<Option<Timestamp>> {
        match self.remote {
            Some(_) => Ok(None),
            None => raw_since::read(&self.path),
        }
    }

    fn names(&self, folder: &Path) -> Result<Vec<OsString>> {
        match &self.remote {
            Some(remote) => Ok(remote.list(folder)?.keys().cloned().collect()),
            None => layout::names(&self.path.join(folder)),
        }
    }

    /// Lists the partitions of `table` that are `wanted`.
    pub fn list(&self, table: Table, wanted: impl Fn(Date) -> bool) -> Result<Listing> {
        if self.remote.is_some() {
            let names = self.names(Path::new(table.name()))?;
            let dates = names
                .iter()
                .filter_map(|it| layout::parse_date(it.to_str()?));
            self.for_each(&Vec::from_iter(dates.filter(|&it| wanted(it))), |&date| {
                (self.names(&layout::partition(Path::new(""), table, date))).map(drop)
            })?;
        }
        Listing::by(&self.path, table, wanted, &|folder| self.names(folder))
    }

    /// The directory that holds its files, or the copies of them.
    pub fn local(&self) -> &Path {
        (self.remote.as_ref()).map_or(&self.path, |remote| &remote.cache)
    }

    /// Copies these files from the bucket, if it is one.
    pub fn fetch(&self, ids: &[FileId]) -> Result<()> {
        match &self.remote {
            Some(remote) => self.for_each(ids, |id| remote.fetch(&id.parquet_path())),
            None => Ok(()),
        }
    }

    /// `None` if the file is gone.
    pub fn open(&self, file: &Path) -> Result<Option<File>> {
        if let Some(remote) = &self.remote {
            remote.fetch(file)?;
        }
        let path = self.local().join(file);
        let mut options = OpenOptions::new();
        match options
            .read(true)
            .custom_flags(OFlag::O_NONBLOCK.bits())
            .open(&path)
        {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => require_regular_file(opened.doing("read", &path)?, &path).map(Some),
        }
    }

    /// Drops from `listing` the finished files that have no row in the time from `since` to `until`.
    pub fn prune(&self, listing: &mut Listing, (since, until): Bounds) -> Result<()> {
        // First the newest file of each writer and every 128th before it, whose footers list the
        // others. Then what is left, such as the files of earlier releases.
        for stride in [footer::LISTED, 1] {
            let finished = listing.files.iter().filter(|(_, forms)| forms.parquet);
            let mut unknown = Vec::from_iter(finished.map(|(&id, _)| id).rev());
            let known = self.bounds();
            unknown.retain(|id| !known.contains_key(id));
            drop(known);
            let writer = |id: &FileId| (id.segment.date, id.segment.recording);
            let sequences = unknown.chunk_by(|a, b| writer(a) == writer(b));
            let chosen = sequences.flat_map(|ids| ids.iter().step_by(stride));
            self.for_each(&Vec::from_iter(chosen), |&&id| self.learn_bounds(id))?;
        }
        let known = self.bounds();
        listing.files.retain(|id, _| match known.get(id) {
            Some(&Some((start, end))) => start <= until && end >= since,
            _ => true,
        });
        Ok(())
    }

    fn bounds(&self) -> MutexGuard<'_, HashMap<FileId, Option<Bounds>>> {
        self.bounds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn learn_bounds(&self, id: FileId) -> Result<()> {
        let footer = match self.footer(&id.parquet_path()) {
            // The file stays in the scan, which reports the damage.
            Err(Error::Unreadable { .. }) => None,
            footer => footer?,
        };
        let found = footer.map(|footer| footer::bounds(id, &footer));
        let mut known = self.bounds();
        known.insert(id, None);
        known.extend((found.into_iter().flatten()).map(|(id, bounds)| (id, Some(bounds))));
        Ok(())
    }

    fn footer(&self, file: &Path) -> Result<Option<ParquetMetaData>> {
        let reader = ParquetMetaDataReader::new;
        if let Some(remote) = &self.remote
            && let Some(size) = remote.size(file)?
            && size > TAIL_BYTES
            && !remote.is_cached(file, size)
        {
            let tail = bytes::Bytes::from(remote.read(file, size - TAIL_BYTES..size)?);
            // A longer footer comes with the whole file.
            if let Ok(footer) = catch_damage(file, || reader().parse_and_finish(&tail)) {
                return Ok(Some(footer));
            }
        }
        let parse = |opened: File| catch_damage(file, || reader().parse_and_finish(&opened));
        self.open(file)?.map(parse).transpose()
    }

    /// A bucket's answers are slow, so it gets many requests at a time. A failure ends them.
    fn for_each<T: Sync>(&self, items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
        if self.remote.is_none() || items.len() < 2 {
            return items.iter().try_for_each(work);
        }
        let next = AtomicUsize::new(0);
        let worker = || {
            while let Some(item) = items.get(next.fetch_add(1, Ordering::Relaxed)) {
                work(item).inspect_err(|_| next.store(items.len(), Ordering::Relaxed))?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let threads = (0..REQUESTS.min(items.len())).map(|_| scope.spawn(worker));
            Vec::from_iter(threads).into_iter().try_for_each(|thread| {
                (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })
    }
}
