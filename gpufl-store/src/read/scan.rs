//! Chooses a table's columns and times, and finds the files that may hold them.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};

use super::damage::SkippedFiles;
use super::part::Part;
use super::selection::Selection;
use crate::layout::Listing;
use crate::{Date, Error, Result, Table, Timestamp};

/// Copying leaves hidden files behind, such as macOS's `._*` and `.DS_Store`. They hold no rows.
fn is_hidden(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// A query of one table. Its time limits only skip files and row groups: it returns every row that
/// overlaps them, and may return others too.
#[derive(Clone, Debug)]
#[must_use]
pub struct Scan {
    roots: Arc<[Arc<Path>]>,
    skipped: SkippedFiles,
    table: Table,
    columns: Option<Vec<String>>,
    dates: Option<RangeInclusive<Date>>,
    since: Timestamp,
    until: Timestamp,
}

impl Scan {
    pub(super) fn new(roots: Arc<[Arc<Path>]>, skipped: SkippedFiles, table: Table) -> Self {
        Self {
            roots,
            skipped,
            table,
            columns: None,
            dates: None,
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
        let selection = Arc::new(Selection {
            schema: self.schema()?,
            since: self.since,
            until: self.until,
            skipped: self.skipped.clone(),
        });
        let mut parts = Vec::new();
        let mut holders = HashMap::new();
        for root in self.roots.iter() {
            let listing = Listing::of(root, self.table, |date| {
                selection.touches(date)
                    && self
                        .dates
                        .as_ref()
                        .is_none_or(|dates| dates.contains(&date))
            })?;
            for path in listing.foreign.into_iter().filter(|path| !is_hidden(path)) {
                let reason = "gpufl did not write it".into();
                selection.skipped.add(path, reason, None);
            }
            for (id, forms) in listing.files {
                if *holders.entry(id.segment).or_insert(root) == root {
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
        Ok(self.parts()?.into_iter().flat_map(|part| part.batches()))
    }
}
