//! Chooses a table's columns and times, and finds the files that may hold them.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};

use super::damage::SkippedFiles;
use super::part::Part;
use super::root::Root;
use super::selection::Selection;
use crate::layout::{FileId, Listing};
use crate::{Date, Error, RecordingId, Result, Table, Timestamp};

/// Some recordings of each of some dates.
pub(super) type Subset = HashMap<Date, HashSet<RecordingId>>;

fn holds(subset: &Subset, id: &FileId) -> bool {
    let recordings = subset.get(&id.segment.date);
    recordings.is_some_and(|ids| ids.contains(&id.segment.recording))
}

/// Copying leaves hidden files behind, such as macOS's `._*` and `.DS_Store`. They hold no rows.
fn is_hidden(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// A query of one table. Its time limits only save work: it returns every row that overlaps them,
/// and may return others too.
#[derive(Clone, Debug)]
#[must_use]
pub struct Scan {
    roots: Arc<[Arc<Root>]>,
    subset: Option<Arc<Subset>>,
    skipped: SkippedFiles,
    table: Table,
    columns: Option<Vec<String>>,
    dates: Option<RangeInclusive<Date>>,
    has_all_dates: bool,
    since: Timestamp,
    until: Timestamp,
}

impl Scan {
    pub(super) fn new(
        roots: Arc<[Arc<Root>]>,
        subset: Option<Arc<Subset>>,
        skipped: SkippedFiles,
        table: Table,
    ) -> Self {
        Self {
            roots,
            subset,
            skipped,
            table,
            columns: None,
            dates: None,
            has_all_dates: false,
            since: Timestamp(i64::MIN),
            until: Timestamp(i64::MAX),
        }
    }

    /// Reads only these columns.
    pub fn columns(mut self, names: &[&str]) -> Self {
        self.columns = Some(names.iter().map(|&name| name.into()).collect());
        self
    }

    /// Passes over files whose rows all end before `time`.
    pub fn since(mut self, time: Timestamp) -> Self {
        self.since = time;
        self
    }

    /// Passes over files whose rows all begin after `time`.
    pub fn until(mut self, time: Timestamp) -> Self {
        self.until = time;
        self
    }

    /// Lists only these partitions. Unlike the times, this leaves every part whole.
    pub fn dates(mut self, dates: RangeInclusive<Date>) -> Self {
        self.dates = Some(dates);
        self
    }

    /// Reads the recordings of a narrowed store on all their dates.
    pub fn on_all_dates(mut self) -> Self {
        self.has_all_dates = true;
        self
    }

    /// The files of the wanted dates and recordings.
    pub(super) fn list(&self, root: &Root) -> Result<Listing> {
        let by_date = self.subset.as_ref().filter(|_| !self.has_all_dates);
        let mut listing = root.list(self.table, |date| {
            // A row may last into the next day, and needs its own date's lookups.
            (date <= self.until.date() && date.next() >= self.since.date())
                && self.dates.as_ref().is_none_or(|it| it.contains(&date))
                && by_date.is_none_or(|subset| subset.contains_key(&date))
        })?;
        if let Some(subset) = &self.subset {
            listing.files.retain(|id, _| match self.has_all_dates {
                true => subset
                    .values()
                    .any(|ids| ids.contains(&id.segment.recording)),
                false => holds(subset, id),
            });
        }
        Ok(listing)
    }

    fn schema(&self) -> Result<SchemaRef> {
        let all = self.table.schema();
        let Some(names) = &self.columns else {
            return Ok(all);
        };
        if let Some(column) = names.iter().find(|name| all.index_of(name).is_err()) {
            return Err(Error::UnknownColumn {
                table: self.table,
                column: column.clone(),
            });
        }
        let fields = all
            .fields()
            .iter()
            .filter(|field| names.contains(field.name()));
        Ok(Arc::new(Schema::new(fields.cloned().collect::<Vec<_>>())))
    }

    /// The files as they are now, by date, recording and sequence. A segment that several
    /// directories hold comes from the first of them.
    pub fn parts(&self) -> Result<Vec<Part>> {
        self.parts_except(&Subset::new())
    }

    /// The same for a caller that will read them all. Those in a bucket are copied now, many at a
    /// time, rather than one by one as they are read.
    pub fn fetch(&self) -> Result<Vec<Part>> {
        let parts = self.parts()?;
        Part::fetch(&parts)?;
        Ok(parts)
    }

    pub(super) fn parts_except(&self, unwanted: &Subset) -> Result<Vec<Part>> {
        let selection = Arc::new(Selection {
            schema: self.schema()?,
            since: self.since,
            until: self.until,
            skipped: self.skipped.clone(),
        });
        let mut parts = Vec::new();
        let mut holders = HashMap::new();
        for root in self.roots.iter() {
            let mut listing = self.list(root)?;
            listing.files.retain(|id, _| !holds(unwanted, id));
            if selection.has_limits() && self.table.time_column().is_some() {
                root.prune(&mut listing, (self.since, self.until))?;
            }
            for path in listing.foreign.into_iter().filter(|path| !is_hidden(path)) {
                let reason = "gpufl did not write it".into();
                selection.skipped.add(path, reason, None);
            }
            for (id, forms) in listing.files {
                if Arc::ptr_eq(*holders.entry(id.segment).or_insert(root), root) {
                    let (selection, root) = (selection.clone(), root.clone());
                    parts.push(Part {
                        selection,
                        root,
                        id,
                        finished: forms.parquet,
                    });
                }
            }
        }
        parts.sort_by_key(|part| part.id);
        Ok(parts)
    }

    /// The batches of every part, in order.
    pub fn batches(&self) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
        Ok(self.fetch()?.into_iter().flat_map(|part| part.batches()))
    }
}
