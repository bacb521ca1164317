//! Reads a finished file.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_schema::{Field, Schema, SchemaRef};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::arrow::arrow_reader::{RowSelection, RowSelectionPolicy};
use parquet::file::metadata::KeyValue;

use super::damage::catch_damage;
use super::footer::{self, group_span};
use super::selection::Selection;
use super::trim::{self, Trimmer};
use crate::error::Context;
use crate::layout::FileId;
use crate::{Error, Result, Table, Timestamp, format};

const BATCH_ROWS: usize = 8192;
/// A row with a list of frames is hundreds of times as large as any other.
const STACK_BATCH_ROWS: usize = 256;

/// What a finished file's footer says.
#[derive(Clone, Debug)]
pub struct Outline {
    /// No row begins before the first time, or ends after the second.
    pub time: Option<(Timestamp, Timestamp)>,
    /// For a rollup, the [`crate::Part::name`] of each file that it sums.
    pub sources: Vec<String>,
}

pub(crate) struct ParquetFile {
    file: File,
    path: PathBuf,
    table: Table,
    footer: ArrowReaderMetadata,
}

impl ParquetFile {
    /// Reads the footer, and checks that the file is ours.
    pub fn new(file: File, path: &Path, table: Table) -> Result<Self> {
        let footer = catch_damage(path, || {
            ArrowReaderMetadata::load(&file, Default::default())
        })?;
        let pairs = footer.metadata().file_metadata().key_value_metadata();
        format::check(path, table, |key| {
            pairs?.iter().find(|pair| pair.key == key)?.value.as_deref()
        })?;
        Ok(Self {
            file,
            path: path.into(),
            table,
            footer,
        })
    }

    pub fn rows(&self) -> u64 {
        self.footer.metadata().file_metadata().num_rows().max(0) as u64
    }

    /// When its last row began. Lookups have no such time.
    pub fn last_start(&self) -> Option<Timestamp> {
        let groups = self.footer.metadata().row_groups().iter();
        groups
            .filter_map(|group| group_span(group, self.table))
            .map(|span| span.last_start)
            .max()
    }

    pub fn outline(&self) -> Outline {
        let footer = self.footer.metadata();
        let pairs = footer.file_metadata().key_value_metadata().into_iter();
        let lists = pairs
            .flatten()
            .filter(|pair| pair.key == format::SOURCES_KEY);
        let lists = lists.filter_map(|pair| pair.value.as_deref());
        Outline {
            time: footer::own_bounds(footer, self.table),
            sources: Vec::from_iter(lists.flat_map(|it| it.split(',')).map(String::from)),
        }
    }

    /// What the footer of the next file says of this one, which is `id`, and of those before.
    pub fn list_for_next(&self, id: FileId) -> KeyValue {
        footer::list_for_next(id, self.footer.metadata())
    }

    /// Reads what `selection` may need, less its first `skip` rows. If `is_whole`, it also reads
    /// all other columns.
    pub fn read(
        self,
        selection: &Selection,
        skip: u64,
        is_whole: bool,
    ) -> Result<ParquetRecordBatchReader> {
        let (mut groups, mut rows_in_doubt) = (Vec::new(), 0);
        for (index, group) in self.footer.metadata().row_groups().iter().enumerate() {
            let span = group_span(group, self.table);
            if span.is_none_or(|span| selection.overlaps(span)) {
                groups.push(index);
                if span.is_some_and(|span| !selection.contains(span)) {
                    rows_in_doubt += group.num_rows().max(0) as usize;
                }
            }
        }
        let mut builder = self.builder(&selection.schema, &groups, is_whole)?;
        if rows_in_doubt > BATCH_ROWS {
            builder = builder
                .with_row_selection(self.trim(selection, &groups)?)
                // The other policy decodes every row, and then drops some.
                .with_row_selection_policy(RowSelectionPolicy::Selectors);
        }
        if skip > 0 {
            builder = builder.with_offset(skip as usize);
        }
        catch_damage(&self.path, || builder.build())
    }

    fn trim(&self, selection: &Selection, groups: &[usize]) -> Result<RowSelection> {
        let all = self.table.schema();
        let fields = all.fields().iter().filter(|field| {
            let name = field.name().as_str();
            self.table.time_column() == Some(name) || trim::COLUMNS.contains(&name)
        });
        let schema = Arc::new(Schema::new(Vec::from_iter(fields.cloned())));
        let builder = self.builder(&schema, groups, false)?;
        let mut reader = catch_damage(&self.path, || builder.build())?;
        let mut trimmer = Trimmer::default();
        while let Some(batch) = catch_damage(&self.path, || reader.next().transpose())? {
            let batch = format::conform(&batch, &schema);
            let batch = batch.map_err(|reason| Error::unreadable(&self.path, reason))?;
            trimmer.add(&batch, (selection.since, selection.until));
        }
        Ok(trimmer.finish())
    }

    fn builder(
        &self,
        schema: &SchemaRef,
        groups: &[usize],
        is_whole: bool,
    ) -> Result<ParquetRecordBatchReaderBuilder<File>> {
        // Files hold plain strings, for other tools' sake. Ask for them as dictionaries.
        let mut columns = Vec::new();
        let mut fields = Vec::new();
        for (index, stored) in self.footer.schema().fields().iter().enumerate() {
            let mut field = Field::clone(stored);
            if let Ok(wanted) = schema.field_with_name(field.name()) {
                columns.push(index);
                if field.data_type().is_string() {
                    field.set_data_type(wanted.data_type().clone());
                }
            } else if is_whole {
                columns.push(index);
            }
            fields.push(field);
        }
        let rows = match schema.field_with_name("frames") {
            Ok(_) => STACK_BATCH_ROWS,
            Err(_) => BATCH_ROWS,
        };
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        let footer = catch_damage(&self.path, || {
            ArrowReaderMetadata::try_new(self.footer.metadata().clone(), options)
        })?;
        let mask = ProjectionMask::roots(footer.parquet_schema(), columns);
        let file = self.file.try_clone().doing("read", &self.path)?;
        Ok(
            ParquetRecordBatchReaderBuilder::new_with_metadata(file, footer)
                .with_projection(mask)
                .with_row_groups(groups.into())
                .with_batch_size(rows),
        )
    }
}
