//! Deletes the oldest files of each tier, and records how far raw events have gone.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use super::aggregate::interval_start;
use crate::directory::Directory;
use crate::layout::{FileId, Listing, date_name};
use crate::read::ParquetFile;
use crate::{AGGREGATE_INTERVAL, Date, Result, Table, Tier, Timestamp, raw_since};

/// The limits of one tier. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// The size of its files.
    pub bytes: Option<u64>,
    /// The age of a file's newest row.
    pub age: Option<Duration>,
}

/// The limits of a store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    /// For [`Tier::Raw`].
    pub raw: Limits,
    /// For [`Tier::Summary`], whose size includes the lookups.
    pub summary: Limits,
}

struct Candidate {
    id: FileId,
    finished: bool,
    bytes: u64,
    modified: Timestamp,
}

impl Retention {
    /// Returns how many raw files are left. The caller holds the store's lock.
    pub(crate) fn apply_to_raw(&self, root: &Directory, now: Timestamp) -> Result<usize> {
        let mut files = raw_files(root)?;
        expire(root, &mut files, self.raw, 0, now).map(|()| files.len())
    }

    /// Lookups that were written after `lookups_since` are kept for rows that may be on their way. The
    /// caller holds the store's lock.
    pub(crate) fn apply(
        &self,
        root: &Directory,
        now: Timestamp,
        lookups_since: Option<Timestamp>,
    ) -> Result<()> {
        let (mut raw, mut summaries, mut lookups) = (Vec::new(), Vec::new(), Vec::new());
        let mut partitions = Vec::new();
        for &table in Table::ALL {
            let listing = Listing::of(root.path(), table, |_| true)?;
            let tier = match table.tier() {
                Tier::Raw => &mut raw,
                Tier::Summary => &mut summaries,
                Tier::Lookup => &mut lookups,
            };
            let files = listing.files.into_iter();
            tier.extend(files.filter_map(|(id, forms)| candidate(root, id, forms.parquet)));
            partitions.extend(listing.dates.into_iter().map(|date| (table, date)));
        }
        expire(root, &mut raw, self.raw, 0, now)?;
        // Writers may still add rows of yesterday, and trust that its lookups are here.
        let is_past = |date: Date| date.next() < now.date();
        let unused = |summaries: &[Candidate]| {
            let dates = raw.iter().chain(summaries).map(|file| file.id.segment.date);
            let used = BTreeSet::from_iter(dates);
            move |file: &&Candidate| {
                is_past(file.id.segment.date) && !used.contains(&file.id.segment.date)
            }
        };
        // Deleting rows cannot free a lookup that no row uses.
        let is_unused = unused(&summaries);
        let lookup_bytes = (lookups.iter().filter(|file| !is_unused(file))).map(|file| file.bytes);
        expire(root, &mut summaries, self.summary, lookup_bytes.sum(), now)?;

        let is_new = |file: &Candidate| lookups_since.is_some_and(|since| file.modified > since);
        for file in lookups.iter().filter(unused(&summaries)) {
            if file.finished && !is_new(file) && verify(root, file.id).is_some() {
                remove(root, file.id)?;
            }
        }
        for (table, date) in partitions.into_iter().filter(|&(_, date)| is_past(date)) {
            if let Ok(directory) = root.existing(table.name()) {
                directory.remove_if_empty(&date_name(date));
            }
        }
        Ok(())
    }
}

/// Deletes the oldest finished raw files, up to about `bytes`, and says whether there were any.
/// The caller holds the store's lock.
pub(crate) fn expire_raw(root: &Directory, bytes: u64, now: Timestamp) -> Result<bool> {
    let mut files = raw_files(root)?;
    files.retain(|file| file.finished);
    let (count, total) = (
        files.len(),
        files.iter().map(|file| file.bytes).sum::<u64>(),
    );
    let limits = Limits {
        bytes: Some(total.saturating_sub(bytes)),
        age: None,
    };
    expire(root, &mut files, limits, 0, now)?;
    Ok(files.len() < count)
}

fn raw_files(root: &Directory) -> Result<Vec<Candidate>> {
    let mut files = Vec::new();
    for &table in Table::ALL.iter().filter(|table| table.tier() == Tier::Raw) {
        let listed = Listing::of(root.path(), table, |_| true)?.files.into_iter();
        files.extend(listed.filter_map(|(id, forms)| candidate(root, id, forms.parquet)));
    }
    Ok(files)
}

fn candidate(root: &Directory, id: FileId, finished: bool) -> Option<Candidate> {
    let name = if finished {
        id.parquet_name()
    } else {
        id.stream_name()
    };
    let file = id
        .directory(root.path())
        .join(name)
        .symlink_metadata()
        .ok()?;
    let modified = Timestamp(
        file.mtime()
            .saturating_mul(1_000_000_000)
            .saturating_add(file.mtime_nsec()),
    );
    file.is_file().then_some(Candidate {
        id,
        finished,
        bytes: file.len(),
        modified,
    })
}

/// Deletes the oldest of `files` until the rest are within `limits`, and leaves those in `files`.
fn expire(
    root: &Directory,
    files: &mut Vec<Candidate>,
    limits: Limits,
    other_bytes: u64,
    now: Timestamp,
) -> Result<()> {
    files.sort_by_key(|file| (file.id.segment.date, file.modified, file.id));
    let total = other_bytes + files.iter().map(|file| file.bytes).sum::<u64>();
    let mut excess = total.saturating_sub(limits.bytes.unwrap_or(u64::MAX));
    let cutoff = limits
        .age
        .map_or(Timestamp(i64::MIN), |age| now.before(age));
    let mut expired = BTreeSet::new();
    let mut last_raw = None;
    // A writer's later files of a table are no older, so their footers need not be read.
    let mut young = BTreeSet::new();
    for file in files.iter().filter(|file| file.finished) {
        let segment = file.id.segment;
        let series = (segment.table, segment.date, segment.recording);
        if excess == 0 && (segment.date.start() >= cutoff || young.contains(&series)) {
            continue;
        }
        // A file with no rows, such as the rollup of an idle time, is as old as its date.
        let end_of_date = segment.date.next().start();
        match verify(root, file.id).map(|file| file.last_start()) {
            Some(last) if excess == 0 && last.unwrap_or(end_of_date) >= cutoff => {
                young.insert(series);
                continue;
            }
            Some(last) => {
                expired.insert(file.id);
                if segment.table.tier() == Tier::Raw {
                    last_raw = last_raw.max(last);
                }
            }
            // gpufl did not write it, so it is kept, and does not count towards the limit.
            None => {}
        }
        excess = excess.saturating_sub(file.bytes);
    }
    // Cap the time at `now`. Otherwise one row with a time far in the future would make readers
    // ignore all raw events until then.
    let since = last_raw.map(|last| interval_start(last.min(now)).after(AGGREGATE_INTERVAL));
    let record = || since.map_or(Ok(()), |since| raw_since::advance(root, since));
    // Record the time before deleting. On a full disk that fails, so try again afterwards.
    let recorded = record();
    for &id in &expired {
        remove(root, id)?;
    }
    files.retain(|file| !expired.contains(&file.id));
    recorded.or_else(|_| record())
}

/// Opens the file if its footer shows that gpufl wrote it. Its name alone is no reason to delete
/// it.
fn verify(root: &Directory, id: FileId) -> Option<ParquetFile> {
    let open = || {
        let directory = root.existing_partition(id.segment.table, id.segment.date)?;
        let name = id.parquet_name();
        let file = directory.open_file(&name, false)?;
        ParquetFile::new(file, &directory.path().join(name), id.segment.table)
    };
    open()
        .inspect_err(|error| tracing::debug!("not expired: {error}"))
        .ok()
}

fn remove(root: &Directory, id: FileId) -> Result<()> {
    root.existing_partition(id.segment.table, id.segment.date)?
        .remove(&id.parquet_name())
}
