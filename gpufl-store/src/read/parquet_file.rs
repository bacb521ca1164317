//! Reads a finished file.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_schema::{Field, Schema};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::statistics::Statistics;

use super::damage::catch_damage;
use super::selection::{Selection, Span};
use crate::{Result, Table, Timestamp, format};

const BATCH_ROWS: usize = 8192;
/// A row with a list of frames is hundreds of times as large as any other.
const STACK_BATCH_ROWS: usize = 256;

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
            .filter_map(|group| self.span(group))
            .map(|span| span.last_start)
            .max()
    }

    fn span(&self, group: &RowGroupMetaData) -> Option<Span> {
        let bounds = |name: &str| {
            let column = group
                .columns()
                .iter()
                .find(|column| column.column_descr().name() == name);
            match column?.statistics()? {
                Statistics::Int64(values) => Some((*values.min_opt()?, *values.max_opt()?)),
                _ => None,
            }
        };
        let (first, last) = bounds(self.table.time_column()?)?;
        let longest = bounds("duration_ns").map_or(0, |(_, longest)| longest);
        let end = Timestamp(last.saturating_add(longest));
        Some(Span {
            first_start: Timestamp(first),
            last_start: Timestamp(last),
            end,
        })
    }

    /// Reads what `selection` may need, less its first `skip` rows. If `is_whole`, it also reads
    /// all other columns.
    pub fn read(
        self,
        selection: &Selection,
        skip: u64,
        is_whole: bool,
    ) -> Result<ParquetRecordBatchReader> {
        let groups = self.footer.metadata().row_groups().iter().enumerate();
        let groups = groups
            .filter(|(_, group)| self.span(group).is_none_or(|span| selection.overlaps(span)))
            .map(|(index, _)| index)
            .collect();
        // Files hold plain strings, for other tools' sake. Ask for them as dictionaries.
        let mut columns = Vec::new();
        let mut fields = Vec::new();
        for (index, stored) in self.footer.schema().fields().iter().enumerate() {
            let mut field = Field::clone(stored);
            if let Ok(wanted) = selection.schema.field_with_name(field.name()) {
                columns.push(index);
                if field.data_type().is_string() {
                    field.set_data_type(wanted.data_type().clone());
                }
            } else if is_whole {
                columns.push(index);
            }
            fields.push(field);
        }
        let has_frames = selection.schema.field_with_name("frames").is_ok();
        let rows = if has_frames {
            STACK_BATCH_ROWS
        } else {
            BATCH_ROWS
        };
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        catch_damage(&self.path, || {
            let footer = ArrowReaderMetadata::try_new(self.footer.metadata().clone(), options)?;
            let mask = ProjectionMask::roots(footer.parquet_schema(), columns);
            let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(self.file, footer)
                .with_projection(mask)
                .with_row_groups(groups)
                .with_batch_size(rows);
            if skip > 0 {
                reader.with_offset(skip as usize)
            } else {
                reader
            }
            .build()
        })
    }
}
